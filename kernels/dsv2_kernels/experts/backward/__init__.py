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
        # Narrow, for the interpreter's sake. The gate tries a model's own widths when it first needs their gradients.
        Signature("bfloat16", 320, 128, 6, trained=True),
        Signature("float16", 128, 256, 3),
        Signature("bfloat16", 128, 64, 2, trained=True, formats=(Format("int4", 1, 32), None, None)),
    ),
    candidates=(MOSAIC_GPU, Candidate("xla", xla.run_backward)),
    is_backward=True,
)
