"""Decode attention over pages in random order: bound by bandwidth at 16 heads, and by the tensor cores at 128."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv2.bench.measure import Case, normal
from dsv2_kernels import mla_decode
from dsv2_kernels.cache_format import CacheFormat

LATENT, WIDTH, PAGE_SIZE = 512, 576, 64
SCALE = 0.1147213868
PLAIN, FP8 = (CacheFormat("bfloat16", LATENT, WIDTH - LATENT, cache_dtype) for cache_dtype in (None, "fp8"))
UNEVEN = (100_000, 30_000, *range(16, 1008, 16))
# Name, heads, lengths, layers and format. Several layers are timed at once, as one may take less than its dispatch.
SHAPES = (
    ("128x4096", 16, (4096,) * 128, 4, PLAIN),
    ("128x4096 in fp8", 16, (4096,) * 128, 4, FP8),
    ("128x4096", 128, (4096,) * 128, 4, PLAIN),
    ("64x1024", 16, (1024,) * 64, 27, PLAIN),
    ("1x131072", 16, (131072,), 12, PLAIN),
    ("64 uneven", 16, UNEVEN, 12, PLAIN),
)


def _arguments(heads: int, lengths: tuple[int, ...], layers: int, format: CacheFormat) -> tuple[Any, ...]:
    """Every layer has its own pages, so that none finds its rows in L2."""
    counts = -(-np.array(lengths) // PAGE_SIZE)
    used = np.arange(counts.max()) < counts[:, None]
    tables = np.zeros((layers, *used.shape), np.int32)
    tables[:, used] = np.random.default_rng(0).permutation(layers * used.sum()).reshape(layers, -1)
    q, pages = normal(len(lengths), heads, WIDTH), normal(int(layers * used.sum()), PAGE_SIZE, WIDTH, seed=1)
    return q, jax.jit(format.pack)(pages), jax.device_put(list(tables)), jax.device_put(np.array(lengths, np.int32))


@jax.jit
def _attend(q: jax.Array, pages: jax.Array, tables: list[jax.Array], lengths: jax.Array) -> jax.Array:
    outs = [mla_decode(q, pages, table, lengths, scale=SCALE, latent=LATENT) for table in tables]
    # One small result keeps every call alive. One for each would cost the host more than a call costs the device.
    return jnp.stack([out[0, 0] for out in outs])


def cases() -> Iterator[Case]:
    for name, heads, lengths, layers, format in SHAPES:
        rows, queries = layers * sum(lengths), layers * len(lengths) * heads
        yield Case(
            f"mla_decode {name}, {heads} heads, {layers} calls",
            _attend,
            partial(_arguments, heads, lengths, layers, format),
            flops=2 * rows * heads * (WIDTH + LATENT),
            bytes=rows * format.row_bytes + 2 * queries * (WIDTH + LATENT),
        )
