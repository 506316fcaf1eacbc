"""Which query sees which key, as bits and as lists of tiles. Spans, causality and the mask all end up in these."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from dsv2_kernels.blocked_matmul import TILE
from dsv2_kernels.mla_prefill.reference import Mask
from dsv2_kernels.mla_prefill.spans import QueryRows


class Walks(NamedTuple):
    """For each tile of one side, the tiles of the other side that it meets."""

    counts: Int32[Array, " tiles"]
    tiles: Int32[Array, "tiles others"]


class Visibility(NamedTuple):
    bits: Int32[Array, "words queries"]  # Row j of the packed keys is bit j % 32 of word j // 32.
    is_edge: Int32[Array, "key_tiles query_tiles"]  # Whether some pair of the tile is hidden.
    of_keys: Walks
    of_queries: Walks


def visibility(rows: QueryRows, mask: Mask, keys: int) -> Visibility:
    """There are whole tiles of both."""
    first = 32 * jnp.arange(keys // 32, dtype=jnp.int32)[:, None] - rows.first_key  # Bit 0's key, in the row's span.
    bits = _lowest_bits(rows.key_count - first) & ~_lowest_bits(-first)
    if mask is not None:
        low, high = (
            mask.at[rows.sequence, rows.position, word].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            for word in (first >> 5, (first >> 5) + 1)
        )
        bits &= lax.shift_right_logical(low, first & 31) | high << 1 << (~first & 31)
    tiles = bits.reshape(keys // TILE, TILE // 32, -1, TILE)
    used, is_edge = (tiles != 0).any((1, 3)), (tiles != -1).any((1, 3))
    return Visibility(bits, is_edge.astype(jnp.int32), _walks(used), _walks(used.T))


def _lowest_bits(count: Array) -> Array:
    return jnp.where(count >= 32, -1, (1 << count.clip(0, 31)) - 1)


def _walks(used: Bool[Array, "tiles others"]) -> Walks:
    """From the last tile down. Causal walks over queries then start together, and share what they read in L2."""
    others = jnp.where(used, jnp.arange(used.shape[1], dtype=jnp.int32), -1)
    return Walks(used.sum(1, dtype=jnp.int32), -jnp.sort(-others))
