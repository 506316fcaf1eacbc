"""Sampling from V2's vocabulary. One call is shorter than its dispatch, so each case is a chain of dependent calls."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dsv2.bench.measure import Case, normal
from dsv2_kernels import sample

VOCAB, CALLS = 102400, 32
# Temperature, top-k and top-p.
SETTINGS = {"greedy": (0.0, 0, 1.0), "top-p": (0.3, 0, 0.95), "top-k and top-p": (1.0, 50, 0.9)}


@jax.jit
def _chain(logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    seeds = jnp.arange(2 * len(logits), dtype=jnp.uint32).reshape(-1, 2)

    def draw(_: int, positions: jax.Array) -> jax.Array:
        return sample(logits, temperature, top_k, top_p, seeds, positions)[0]

    return jax.lax.fori_loop(0, CALLS, draw, jnp.zeros_like(top_k), unroll=jax.default_backend() == "gpu")


def _arguments(batch: int, setting: tuple[float, int, float]) -> tuple[Any, ...]:
    return normal(batch, VOCAB, scale=2.0, dtype=jnp.float32), *(jnp.full(batch, value) for value in setting)


def cases() -> Iterator[Case]:
    for batch in (1, 64):
        for name, setting in SETTINGS.items():
            arguments = partial(_arguments, batch, setting)
            yield Case(
                f"sample {name}, batch {batch}, {CALLS} calls", _chain, arguments, bytes=CALLS * batch * VOCAB * 4
            )
