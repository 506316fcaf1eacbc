"""Gumbel noise that is a function of (seed, position, token) and of nothing else.

The sampled token is the one with the largest logit plus noise. Unlike a search in the cumulative distribution, that
does not depend on the order of a long sum, so every candidate and every batch shape draws the same token.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def _scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """A bijection in which every input bit flips every output bit half the time (MurmurHash3's constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def gumbel(seeds: UInt32[Array, "B 2"], positions: Int32[Array, " B"], vocab: int) -> Float32[Array, "B V"]:
    counter = _scramble(positions.astype(jnp.uint32) + _GOLDEN_RATIO)
    inner = _scramble(_scramble(seeds[:, 0] ^ counter) + seeds[:, 1])
    outer = _scramble(_scramble(seeds[:, 1] ^ _GOLDEN_RATIO) + counter) ^ seeds[:, 0]
    bits = _scramble(_scramble(jnp.arange(vocab, dtype=jnp.uint32) + inner[:, None]) ^ outer[:, None])
    # Large noise comes from small uniforms, where float32 keeps all 32 bits: rare tokens get their true share.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, _BELOW_ONE)
    return -jnp.log(-jnp.log1p(-uniform))
