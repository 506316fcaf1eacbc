"""What the candidates that read weights through the CUDA loader share. A build reads one kind: the routed experts'."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from dsv2_kernels.cuda import needs_16_bits, needs_whole_steps
from dsv2_kernels.cuda.weights import loader_refusal
from dsv2_kernels.experts.reference import Mlp, Signature
from dsv2_kernels.experts.xla import add_unrouted
from dsv2_kernels.quantised import Format


def refusal(signature: Signature) -> str | None:
    widths = {"hidden": signature.hidden, "width": signature.width, "shared_width": signature.shared_width}
    routed = (signature.formats or ())[:3]
    return needs_16_bits(signature.dtype) or needs_whole_steps(**widths) or loader_refusal(routed, max(widths.values()))


def formats_read(signature: Signature) -> tuple[Format | None, ...]:
    """Those of the routed experts, and of the shared MLP if it is of their kind."""
    formats = signature.formats or ()
    return formats[:3] if loader_refusal(formats, signature.shared_width) else formats


def without_unlike_shared(
    signature: Signature, x: Array, shared: Mlp | None, residual: Array | None
) -> tuple[Signature, Mlp | None, Array | None]:
    """Leaves a shared MLP of another kind to XLA, as part of the residual. Kimi-K2.5 quantises routed experts only."""
    if not signature.formats or formats_read(signature) == signature.formats:
        return signature, shared, residual
    residual = add_unrouted(jnp.zeros_like(x, jnp.float32), x, shared, residual)
    return replace(signature, shared_width=0, residual=True, formats=signature.formats[:3]), None, residual
