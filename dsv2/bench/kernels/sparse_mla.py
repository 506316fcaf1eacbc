"""Attention of 128 heads over 2048 slots scattered through the cache, for a prefill and for a decode step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from dsv2.bench.measure import Case, normal
from dsv2_kernels import sparse_mla

HEADS, LATENT, WIDTH, PAGE_SIZE, TOP_K = 128, 512, 576, 64, 2048
SCALE = 0.1352337789
SHAPES = ((4096, 8192), (4096, 131072), (64, 1 << 20))  # Queries, and the cache rows that they choose from.


def _arguments(queries: int, rows: int) -> tuple[Any, ...]:
    """Each query has one random row from each of TOP_K equal stretches of the cache, in random order."""
    rng, stretch = np.random.default_rng(0), rows // TOP_K
    slots = rng.permuted(np.arange(TOP_K) * stretch + rng.integers(stretch, size=(queries, TOP_K)), axis=1)
    pages = normal(rows // PAGE_SIZE, PAGE_SIZE, WIDTH, seed=1)
    return normal(queries, HEADS, WIDTH), pages, jax.device_put(slots.astype(np.int32))


def cases() -> Iterator[Case]:
    attend = jax.jit(partial(sparse_mla, scale=SCALE, latent=LATENT))
    for queries, rows in SHAPES:
        distinct_rows = rows * (1 - (1 - TOP_K / rows) ** queries)
        yield Case(
            f"sparse_mla {queries} queries, {rows} rows",
            attend,
            partial(_arguments, queries, rows),
            flops=2 * queries * TOP_K * HEADS * (WIDTH + LATENT),
            bytes=2 * (distinct_rows * WIDTH + queries * HEADS * (WIDTH + LATENT)) + 4 * queries * TOP_K,
        )
