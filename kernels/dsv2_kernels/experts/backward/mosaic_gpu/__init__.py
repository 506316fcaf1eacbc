"""The experts' backward pass for Hopper: grouped matmuls in Pallas's Mosaic GPU dialect, with XLA between them.

The choices are sorted by expert into tiles of 128 rows. Two products compute gate and up again, so the forward pass
saves nothing. Three more give the inputs' gradient, and where the experts are trained, three give theirs.
"""

from typing import Any

from dsv2_kernels.cuda import needs_16_bits
from dsv2_kernels.experts.backward.reference import Gradients, Signature
from dsv2_kernels.quantised import needs_plain_weights
from dsv2_platforms import Candidate, Requires, Sm, Target


def accepts(signature: Signature) -> str | None:
    if reason := needs_plain_weights(signature.formats) or needs_16_bits(signature.dtype):
        return reason
    if any(width % 64 or width < 128 for width in (signature.hidden, signature.width)):
        return f"needs widths from 128 on in steps of 64, not {signature.hidden} and {signature.width}"
    return None


def run(target: Target, signature: Signature, *arrays: Any) -> Gradients:
    from dsv2_kernels.experts.backward.mosaic_gpu.grouped import gradients  # Mosaic GPU is slow to import.

    return gradients(signature, target.interpret, *arrays)


MOSAIC_GPU = Candidate[Signature](
    "mosaic_gpu",
    run,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0), tools=("ptxas",)),
    accepts,
    shared_memory=lambda signature: 227 * 1024,
)
