"""The backward pass of one V2-Lite layer's routed experts, as `jax.vjp` runs it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

from dsv2.bench.kernels.experts import forward_case
from dsv2.bench.measure import Case, normal, run_backward
from dsv2_kernels import experts

TOKENS = 4096


@jax.jit(static_argnums=0)
def _forward(trained: bool, x: jax.Array, ids: jax.Array, weights: jax.Array, *stacks: jax.Array) -> Any:
    def call(x: jax.Array, weights: jax.Array, *own: jax.Array) -> jax.Array:
        return experts(x, ids, weights, *(own or stacks))

    return jax.vjp(call, x, weights, *stacks[: 3 * trained])


def _arguments(forward: Case, trained: bool) -> tuple[Any, ...]:
    out, pull = _forward(trained, *forward.arguments()[1:])
    return pull, normal(*out.shape, seed=4)


def cases() -> Iterator[Case]:
    """Beside the forward pass's three products there are five, or eight with the experts' own gradients."""
    forward = forward_case(TOKENS)
    for trained, products in ((False, 5), (True, 8)):
        name = f"experts_backward, {TOKENS} tokens, {'trained' if trained else 'frozen'}"
        work = forward.flops * products / 3, forward.bytes * (1 + trained)
        yield Case(name, run_backward, partial(_arguments, forward, trained), *work)
