"""Absorbed attention of each sequence's newest token over its paged latent cache."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.mla_decode.cuda import MMA, WGMMA
from dsv2_kernels.mla_decode.reference import Signature, cuda_examples, examples, reference
from dsv2_kernels.mla_decode.tpu import PALLAS_TPU
from dsv2_kernels.mla_decode.xla import XLA
from dsv2_platforms import Error, Operation

OPERATION = Operation[Signature](
    "mla_decode",
    reference=reference,
    examples=examples,
    signatures=(
        Signature("bfloat16", heads=16, latent=512, rope=64, page_size=64, scale=0.1147213868),  # V2-Lite
        Signature("bfloat16", heads=128, latent=512, rope=64, page_size=64, scale=0.1352337789),  # V3
        Signature("bfloat16", heads=20, latent=512, rope=64, page_size=64, scale=0.0625),  # GLM-4.7-Flash
        Signature("bfloat16", heads=9, latent=192, rope=192, page_size=64, scale=192**-0.5),  # The default model
        Signature("float16", heads=20, latent=512, rope=64, page_size=64, scale=0.0625),
        Signature("bfloat16", heads=16, latent=512, rope=64, page_size=64, scale=0.1147213868, cache_dtype="fp8"),
    ),
    candidates=(WGMMA.candidate(cuda_examples), MMA.candidate(cuda_examples), PALLAS_TPU, XLA),
)


def mla_decode(
    q: Float[Array, "batch heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    page_table: Int[Array, "batch table"],
    lengths: Int[Array, " batch"],
    *,
    scale: float,
    latent: int,
) -> Float[Array, "batch heads latent"]:
    """softmax(scale · q · rowsᵀ) · rows[:, :latent], over each sequence's cache rows. All heads read the same rows.

    Rows past a sequence's length have no effect, even if they are NaN, and a length of 0 gives 0.

    Args:
        q: [batch, heads, latent + rope], one query a sequence, from `mla_absorb`.
        pages: [pages, page_size, latent + rope] in q's dtype, or uint8 for fp8 rows (`cache_format.CacheFormat`).
        page_table: [batch, table]. Position p of sequence b is row `p % page_size` of page
            `page_table[b, p // page_size]`.
        lengths: [batch], how many rows each sequence has, counting the query's own.

    Returns:
        [batch, heads, latent] in q's dtype, for `value_up`.
    """
    signature = Signature.of(q, pages, scale=scale, latent=latent)
    if page_table.ndim != 2 or len(page_table) != len(q) or lengths.shape != (len(q),):
        raise Error(
            f"{len(q)} queries need a page table of {len(q)} rows and {len(q)} lengths, "
            f"not shapes {page_table.shape} and {lengths.shape}"
        )
    if 0 in (*page_table.shape, len(pages)):
        return jnp.zeros_like(q[..., :latent])
    return OPERATION(signature, q, pages, jnp.asarray(page_table, jnp.int32), jnp.asarray(lengths, jnp.int32))
