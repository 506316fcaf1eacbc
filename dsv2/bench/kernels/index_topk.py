"""The indexer at V3.2's and GLM-5's sizes: the last chunk of a long prefill, and decode."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dsv2.bench.measure import Case, normal
from dsv2_kernels import index_topk

WIDTH, TOP_K, PAGE_SIZE = 128, 2048, 64
# Heads, sequences, new tokens in each, and their length with those.
SHAPES = ((64, 1, 4096, 8192), (64, 1, 4096, 131072), (32, 1, 4096, 131072), (64, 32, 1, 32768))


def _arguments(heads: int, batch: int, queries: int, length: int) -> tuple[Any, ...]:
    pages = batch * length // PAGE_SIZE
    return (
        normal(batch * queries, heads, WIDTH),
        normal(batch * queries, heads, seed=1, dtype=jnp.float32),
        normal(pages, PAGE_SIZE, WIDTH, seed=2),
        jax.random.permutation(jax.random.key(0), pages).reshape(batch, -1),
        jnp.full(batch, queries),
        jnp.full(batch, length - queries),
    )


def cases() -> Iterator[Case]:
    choose = jax.jit(partial(index_topk, k=TOP_K))
    for shape in SHAPES:
        heads, batch, queries, length = shape
        yield Case(
            f"index_topk {heads} heads, {batch}x{queries} of {length}",
            choose,
            partial(_arguments, *shape),
            flops=batch * queries * (2 * length - queries + 1) * heads * WIDTH,
            bytes=batch * (2 * WIDTH * (length + queries * heads) + 4 * queries * TOP_K),
        )
