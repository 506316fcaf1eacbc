"""Rotary positions. The frequencies, YaRN's included, are the config's."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsv2.config import Config
from dsv2_kernels.formulas import rope


def rotation(config: Config, positions: Int[Array, " tokens"]) -> tuple[Array, Array]:
    """The cosine and sine, [tokens, pairs], that turn each pair at each position."""
    frequencies = jnp.asarray(config.rope.frequencies(config.qk_rope_head_dim), jnp.float32)
    angles = positions[:, None].astype(jnp.float32) * frequencies
    return config.rope.amplitude * jnp.cos(angles), config.rope.amplitude * jnp.sin(angles)


def rotate_tail(x: Float[Array, "tokens heads width"], cos: Array, sin: Array) -> Float[Array, "tokens heads width"]:
    """Attention's layout: the last dimensions turn, in interleaved pairs."""
    still = x.shape[-1] - 2 * cos.shape[-1]
    return jnp.concatenate([x[..., :still], rope(x[..., still:], cos, sin)], axis=-1)


def rotate_head(
    x: Float[Array, "tokens heads width"], cos: Array, sin: Array, interleaved: bool
) -> Float[Array, "tokens heads width"]:
    """The indexer's layout: the first dimensions turn, paired with their neighbours or across the two halves."""
    pairs = cos.shape[-1]
    turning = x[..., : 2 * pairs]
    if not interleaved:  # Queries and keys are reordered alike, which leaves their products as they were.
        turning = jnp.stack([x[..., :pairs], x[..., pairs : 2 * pairs]], axis=-1).reshape(turning.shape)
    return jnp.concatenate([rope(turning, cos, sin), x[..., 2 * pairs :]], axis=-1)
