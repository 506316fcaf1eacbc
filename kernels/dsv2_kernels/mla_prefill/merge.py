"""What may follow attention: joining parts that saw different keys, and quantising the result."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

FP8_MAX = 448.0


def merge_attention(
    out_a: Float[Array, "tokens heads width"],
    lse_a: Float32[Array, "tokens heads"],
    out_b: Float[Array, "tokens heads width"],
    lse_b: Float32[Array, "tokens heads"],
) -> tuple[Float32[Array, "tokens heads width"], Float32[Array, "tokens heads"]]:
    """Attention over the keys of both parts, from two results of `mla_prefill` for the same queries.

    Args:
        out_a, out_b: [tokens, heads, width].
        lse_a, lse_b: float32 [tokens, heads].

    Returns:
        The output and the log-sum-exp, in those shapes and in float32. A row with no key in either gives 0 and -inf.
    """
    peak = lax.stop_gradient(jnp.maximum(lse_a, lse_b))
    empty = jnp.isneginf(peak)
    shift = jnp.where(empty, 0, peak)
    weight_a, weight_b = jnp.exp(lse_a - shift), jnp.exp(lse_b - shift)
    total = jnp.where(empty, 1, weight_a + weight_b)
    out = (weight_a / total)[..., None] * out_a + (weight_b / total)[..., None] * out_b
    return out, peak + jnp.log(total)


def quantise_output(out: Float[Array, "*shape"], scale: float) -> Float[Array, "*shape"]:
    """`out / scale` in fp8, of any shape. It saturates, because e4m3 turns an overflow into NaN."""
    return jnp.clip(out.astype(jnp.float32) * (1 / scale), -FP8_MAX, FP8_MAX).astype(jnp.float8_e4m3fn)
