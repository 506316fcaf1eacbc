"""The bit mask, rearranged so that each thread finds the bits for its own scores in its own words.

In wgmma's layout a thread holds the same two columns of every eight. So within each stretch of 256 keys, key j moves to
bit j // 8 of word j % 8, and a row's eight words load just as eight columns of scores would.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from dsv2_kernels.mla_prefill.mosaic_gpu import TILE
from dsv2_kernels.mla_prefill.mosaic_gpu.plan import Plan, Ref
from dsv2_kernels.mla_prefill.spans import Spans, locate_rows


class ThreadMask(NamedTuple):
    words: Int32[Array, "rows words"]  # By packed row.
    used: Int32[Array, "tiles key_blocks"]  # Whether any bit is set.


def rearrange(plan: Plan, mask: Int32[Array, "batch padded words"], spans: Spans) -> ThreadMask:
    count = plan.tiles * TILE
    rows = locate_rows(spans, count)
    words = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % 8)])[rows.sequence, rows.position]
    used = (words.reshape(plan.tiles, TILE, -1, plan.key_block // 32) != 0).any((1, 3))
    stretches, column = words.reshape(count, -1, 8), jnp.arange(8, dtype=jnp.int32)
    # The product gathers one bit from each byte of a word into bits 24 to 27.
    nibbles = [((stretches[..., i, None] >> column) & 0x01010101) * 0x01020408 >> 24 & 15 for i in range(8)]
    moved = sum((nibble << 4 * i for i, nibble in enumerate(nibbles)), start=jnp.int32(0))
    return ThreadMask(moved.reshape(count, -1), used.astype(jnp.int32))


def load_words(words: Ref, rows: pl.Slice, first_key: Array) -> Int32[Array, "rows 8"]:
    stretch = words.at[rows, pl.ds(pl.multiple_of((first_key >> 8) * 8, 8), 8)]
    return plgpu.load(stretch, layout=plgpu.Layout.WGMMA, optimized=False)


def apply_words(scores: Array, words: Int32[Array, "rows 8"], first_key: Array) -> Array:
    # The barrier keeps the compiler from shifting again for every score.
    bits = lax.optimization_barrier(words >> (first_key >> 3 & 31))
    eights = range(scores.shape[1] // 8)
    return jnp.concatenate([jnp.where(bits & 1 << i != 0, scores[:, 8 * i : 8 * i + 8], -jnp.inf) for i in eights], 1)
