"""The backward pass of causal attention at V2's widths, as `jax.vjp` runs it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

from dsv2.bench.kernels.mla_prefill import KEY_WIDTH, SCALE, VALUE_WIDTH, case_name, dense_inputs, masked_inputs
from dsv2.bench.measure import Case, normal, run_backward
from dsv2_kernels import mla_prefill

DENSE = ((1, 16, 4096), (1, 16, 16384), (1, 128, 4096))
MASKED = ((1, 128, 4096),)


@jax.jit
def _forward(q: jax.Array, k: jax.Array, v: jax.Array, spans: Any, mask: jax.Array | None = None) -> Any:
    return jax.vjp(lambda q, k, v: mla_prefill(q, k, v, spans, scale=SCALE, mask=mask)[0], q, k, v)


def _arguments(inputs: Callable[..., tuple[Any, ...]], *shape: int) -> tuple[Any, ...]:
    out, pull = _forward(*inputs(*shape))
    return pull, normal(*out.shape, seed=3)


def cases() -> Iterator[Case]:
    """The work is five products, of which one computes the scores again."""
    for kind, inputs, shapes in (("", dense_inputs, DENSE), (" masked", masked_inputs, MASKED)):
        for shape in shapes:
            batch, heads, length = shape
            name, rows = case_name(f"mla_prefill_backward{kind}", shape), batch * heads * length
            flops, size = rows * length * (3 * KEY_WIDTH + 2 * VALUE_WIDTH), 8 * rows * (KEY_WIDTH + VALUE_WIDTH)
            yield Case(name, run_backward, partial(_arguments, inputs, *shape), flops, size)
