"""Causal attention at V2's widths, dense and under a scattered top-k mask."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dsv2.bench.measure import Case, normal
from dsv2_kernels import Spans, mla_prefill, pack_mask

KEY_WIDTH, VALUE_WIDTH, TOP_K = 192, 128, 2048
SCALE = KEY_WIDTH**-0.5
# Batch, heads and length.
DENSE = ((16, 16, 1024), (1, 16, 4096), (1, 16, 16384), (1, 128, 4096), (1, 128, 8192), (1, 128, 16384))
MASKED = ((1, 128, 4096), (1, 128, 8192), (1, 128, 16384))
PADDED_CUDNN = ((1, 16, 16384), (1, 128, 4096))


def case_name(kind: str, shape: tuple[int, int, int]) -> str:
    return f"{kind} {'x'.join(map(str, shape))}"


def prompts(batch: int, length: int) -> Spans:
    starts, lens = jnp.arange(batch) * length, jnp.full(batch, length)
    return Spans(starts, lens, starts, lens, jnp.zeros_like(lens))


@jax.jit(static_argnums=0)
def scattered_indices(length: int) -> jax.Array:
    """For each position, one random key from each of TOP_K equal stretches of its past: no tile is empty."""
    past, slot = jnp.arange(1, length + 1)[:, None], jnp.arange(TOP_K)
    low, high = slot * past // TOP_K, (slot + 1) * past // TOP_K
    return jnp.where(high > low, jax.random.randint(jax.random.key(0), low.shape, low, high), -1)


def dense_inputs(batch: int, heads: int, length: int) -> tuple[Any, ...]:
    widths = KEY_WIDTH, KEY_WIDTH, VALUE_WIDTH
    return *(normal(batch * length, heads, w, seed=seed) for seed, w in enumerate(widths)), prompts(batch, length)


def _pack(indices: jax.Array, spans: Spans) -> jax.Array:
    return pack_mask(indices, spans, jnp.zeros(1, jnp.int32), queries=len(indices), keys=len(indices))


def _indices(length: int) -> tuple[Any, ...]:
    return scattered_indices(length), prompts(1, length)


def masked_inputs(batch: int, heads: int, length: int) -> tuple[Any, ...]:
    return *dense_inputs(batch, heads, length), jax.jit(_pack)(*_indices(length))


def _padded(batch: int, heads: int, length: int) -> tuple[Any, ...]:
    return tuple(normal(batch, length, heads, KEY_WIDTH, seed=seed) for seed in range(3))


def cases() -> Iterator[Case]:
    attend = jax.jit(lambda q, k, v, spans, mask=None: mla_prefill(q, k, v, spans, scale=SCALE, mask=mask))
    kinds = [("mla_prefill", attend, dense_inputs, DENSE), ("mla_prefill masked", attend, masked_inputs, MASKED)]
    if jax.default_backend() == "gpu":
        cudnn = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"))
        kinds.append(("jax.nn cuDNN, padded values", cudnn, _padded, PADDED_CUDNN))
    for kind, function, arguments, shapes in kinds:
        for shape in shapes:
            batch, heads, length = shape
            per_key = batch * heads * length * (KEY_WIDTH + VALUE_WIDTH)
            yield Case(case_name(kind, shape), function, partial(arguments, *shape), per_key * length, 4 * per_key)
    for _, _, length in MASKED:
        yield Case(
            f"pack_mask {length}", jax.jit(_pack), partial(_indices, length), bytes=length * (4 * TOP_K + length / 8)
        )
