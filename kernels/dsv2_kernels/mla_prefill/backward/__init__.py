"""The gradients of `mla_prefill`'s queries, keys and values, from its saved output and log-sum-exp."""

from dsv2_kernels.mla_prefill import xla
from dsv2_kernels.mla_prefill.backward.mosaic_gpu import MOSAIC_GPU
from dsv2_kernels.mla_prefill.backward.reference import Signature, compare, examples, reference
from dsv2_platforms import Candidate, Operation

OPERATION = Operation[Signature](
    "mla_prefill_backward",
    reference=reference,
    examples=examples,
    compare=compare,
    signatures=(
        Signature("bfloat16", 192, 128, 0.1147213868),  # V2 and V2-Lite
        Signature("bfloat16", 256, 256, 256**-0.5, masked=True),  # GLM
        Signature("float16", 192, 64, 192**-0.5, masked=True),  # The default model, on packed documents
    ),
    candidates=(MOSAIC_GPU, Candidate("xla", xla.run_backward)),
    is_backward=True,
)
