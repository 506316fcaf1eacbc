"""V2-Lite's projections for a few tokens.

One is shorter than its dispatch and fits in the L2 cache, so each case is a chain of calls, each with its own weights.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from dsv2.bench.measure import Case, normal
from dsv2_kernels import project

HIDDEN, DENSE, VOCAB, LAYERS = 2048, 10944, 102400, 27


@jax.jit
def _attention_outputs(x: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
    for weights in layers:
        [x] = project(x, weights, residual=x)
    return x


@jax.jit
def _dense_mlps(x: jax.Array, layers: list[list[jax.Array]]) -> jax.Array:
    for norm, gate, up, down in layers:
        [inner] = project(x, (gate, up), norm=norm, gated=True)
        [x] = project(inner, (down,), residual=x)
    return x


@jax.jit
def _logits(x: jax.Array, layers: list[list[jax.Array]]) -> list[Any]:
    return [project(x, (weight,), norm=norm, dtype="float32") for norm, weight in layers]


def _arguments(tokens: int, layers: int, shapes: list[tuple[int, ...]]) -> tuple[Any, ...]:
    return normal(tokens, HIDDEN), [[normal(*shape, seed=i, scale=0.01) for shape in shapes] for i in range(layers)]


def cases() -> Iterator[Case]:
    chains: list[tuple[str, Any, int, list[tuple[int, ...]]]] = [
        ("attention outputs", _attention_outputs, LAYERS, [(HIDDEN, HIDDEN)]),
        ("dense MLPs", _dense_mlps, 4, [(HIDDEN,), (DENSE, HIDDEN), (DENSE, HIDDEN), (HIDDEN, DENSE)]),
        ("output heads", _logits, 2, [(HIDDEN,), (VOCAB, HIDDEN)]),
    ]
    for name, function, layers, shapes in chains:
        parameters = layers * sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
        for tokens in (1, 8):
            yield Case(
                f"project, {layers} {name}, {tokens} token{'s' * (tokens > 1)}",
                function,
                partial(_arguments, tokens, layers, shapes),
                flops=2 * tokens * parameters,
                bytes=2 * parameters,
            )
