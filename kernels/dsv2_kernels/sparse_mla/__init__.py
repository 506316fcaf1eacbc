"""Absorbed attention of each query over its own choice of cache rows."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.mla_decode.cuda import MMA, WGMMA
from dsv2_kernels.mla_decode.reference import Signature
from dsv2_kernels.sparse_mla.reference import cuda_examples, examples, reference
from dsv2_kernels.sparse_mla.xla import XLA
from dsv2_platforms import Error, Operation

OPERATION = Operation[Signature](
    "sparse_mla",
    reference=reference,
    examples=examples,
    signatures=(
        Signature("bfloat16", heads=128, latent=512, rope=64, page_size=64, scale=0.1352337789),  # V3.2
        Signature("bfloat16", heads=64, latent=512, rope=64, page_size=64, scale=0.0625),  # GLM-5
        Signature("bfloat16", heads=16, latent=512, rope=64, page_size=64, scale=0.1352337789),  # An eighth of V3.2
        Signature("float16", heads=32, latent=512, rope=64, page_size=64, scale=0.1352337789),
        Signature("bfloat16", heads=16, latent=512, rope=64, page_size=64, scale=0.1352337789, cache_dtype="fp8"),
    ),
    candidates=(WGMMA.candidate(cuda_examples), MMA.candidate(cuda_examples), XLA),
)


def sparse_mla(
    q: Float[Array, "tokens heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    slots: Int[Array, "tokens k"],
    *,
    scale: float,
    latent: int,
) -> Float[Array, "tokens heads latent"]:
    """softmax(scale · q · rowsᵀ) · rows[:, :latent], over the cache rows that each query names.

    Args:
        q: [tokens, heads, latent + rope], from `mla_absorb`.
        pages: [pages, page_size, latent + rope] in q's dtype, or uint8 for fp8 rows (`cache_format.CacheFormat`).
        slots: [tokens, k], each page · page_size + row. A slot of -1 is unused and may stand anywhere. `index_topk`
            gives positions, which the page table turns into slots.

    Returns:
        [tokens, heads, latent] in q's dtype, for `value_up`. A query with no slot gives 0.
    """
    signature = Signature.of(q, pages, scale=scale, latent=latent)
    if slots.ndim != 2 or len(slots) != len(q):
        raise Error(f"{len(q)} queries need slots of shape [{len(q)}, k], not {slots.shape}")
    if 0 in (*slots.shape, len(pages)):
        return jnp.zeros_like(q[..., :latent])
    return OPERATION(signature, q, pages, jnp.asarray(slots, jnp.int32))
