"""The gradients of the routed experts' inputs, of the choices' weights and, if wanted, of the experts themselves."""

from dsv2_kernels.experts import xla
from dsv2_kernels.experts.backward.mosaic_gpu import MOSAIC_GPU
from dsv2_kernels.experts.backward.reference import Signature, examples, reference
from dsv2_kernels.quantised import Format
from dsv2_platforms import Candidate, Operation

OPERATION = Operation[Signature](
    "experts_backward",
    reference=reference,
    examples=examples,
    signatures=(
        Signature("bfloat16", 576, 384, 3, trained=True),  # The default model
        Signature("float16", 320, 128, 6),
        Signature("bfloat16", 128, 64, 2, trained=True, formats=(Format("int4", 1, 32), None, None)),
    ),
    candidates=(MOSAIC_GPU, Candidate("xla", xla.run_backward)),
)
