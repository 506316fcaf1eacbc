"""The experts of one V2-Lite layer, from a decode step to a long prefill."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv2.bench.measure import Case, normal
from dsv2_kernels import experts

EXPERTS, TOP_K, SHARED, HIDDEN, WIDTH = 64, 6, 2, 2048, 1408
PARAMETERS = 3 * HIDDEN * WIDTH  # Of one expert.


def _mlp(width: int, *stack: int) -> tuple[Any, ...]:
    shapes = ((width, HIDDEN), (width, HIDDEN), (HIDDEN, width))
    return tuple(normal(*stack, *shape, seed=seed, scale=0.02) for seed, shape in enumerate(shapes, 1))


def forward_case(tokens: int, *, shared: bool = False) -> Case:
    rng = np.random.default_rng(0)
    ids = rng.random((tokens, EXPERTS)).argsort()[:, :TOP_K].astype(np.int32)
    weights = rng.uniform(0.05, 0.3, ids.shape).astype(np.float32)

    def arguments() -> tuple[Any, ...]:
        x = normal(tokens, HIDDEN)
        options = {"shared": _mlp(SHARED * WIDTH), "residual": x} if shared else {}
        return options, x, jnp.asarray(ids), jnp.asarray(weights), *_mlp(WIDTH, EXPERTS)

    return Case(
        f"experts, {tokens} token{'s' * (tokens > 1)}{', with the shared ones' * shared}",
        jax.jit(lambda options, *arrays: experts(*arrays, **options)),
        arguments,
        flops=2 * tokens * (TOP_K + SHARED * shared) * PARAMETERS,
        bytes=2 * (len(np.unique(ids)) + SHARED * shared) * PARAMETERS,
    )


def cases() -> Iterator[Case]:
    yield from (forward_case(1), forward_case(64), forward_case(4096), forward_case(4096, shared=True))
