"""The specification of `mla_prefill_backward`, and the inputs on which candidates are held to it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float32

from dsv2_kernels.mla_prefill import reference as forward
from dsv2_kernels.mla_prefill.reference import Keys, Mask, Queries, Values
from dsv2_kernels.mla_prefill.spans import Spans
from dsv2_platforms import compare_by_dtype
from dsv2_platforms.devices import attached

type Pair = tuple[Array, Float32[Array, "tokens heads"]]  # The output and the log-sum-exp, or their cotangents.
type Gradients = tuple[Queries, Keys, Values]


@dataclass(frozen=True)
class Signature:
    dtype: str
    key_width: int
    value_width: int
    scale: float
    masked: bool = False

    @property
    def forward(self) -> forward.Signature:
        return forward.Signature(self.dtype, self.key_width, self.value_width, self.scale, self.masked)


def reference(
    signature: Signature, q: Queries, k: Keys, v: Values, spans: Spans, mask: Mask, saved: Pair, cotangents: Pair
) -> Gradients:
    """JAX's own derivative of the forward reference, for the output as it was saved.

    A score's gradient depends on d_out · out - d_lse. So rounding the output is the same as moving d_lse.
    """
    exact, wide = replace(signature.forward, dtype="float32"), (x.astype(np.float32) for x in (q, k, v))
    (out, _), pull = jax.vjp(lambda q, k, v: forward.reference(exact, q, k, v, spans, mask), *wide)
    d_out, d_lse = cotangents[0].astype(np.float32), cotangents[1]
    return jax.tree.map(lambda d: d.astype(q.dtype), pull((d_out, d_lse - (d_out * (saved[0] - out)).sum(-1))))


def compare(signature: Signature, arrays: tuple[Any, ...], got: Gradients, want: Gradients) -> str | None:
    """Holds each row to its own size. That of a query with two keys is ten times the usual, as is its rounding."""

    def in_proportion(result: Any, right: Any) -> Any:
        if (result.shape, result.dtype) != (right.shape, right.dtype):
            return result
        squares = np.square(np.asarray(right, np.float64)).mean(-1, keepdims=True)
        sizes = np.sqrt(np.maximum(squares, squares.mean() / 4 or 1))
        return (np.asarray(result, np.float64) / sizes).astype(np.float32)

    if isinstance(got, tuple) and len(got) == len(want):
        got, want = (jax.tree.map(in_proportion, each, want) for each in (got, want))
    return compare_by_dtype(signature, arrays, got, want)


def example(
    signature: Signature, rng: np.random.Generator, sizes: tuple[int, int, int], *spans: Any
) -> tuple[Any, ...]:
    """A forward example with its results, and random cotangents."""
    arrays = forward.example(signature.forward, rng, sizes, *spans)
    with jax.ensure_compile_time_eval(), jax.default_device(next(iter(attached("cpu")), None)):
        saved = jax.device_get(_forward_results(signature.forward, *arrays))
    return *arrays, saved, tuple(rng.standard_normal(each.shape, np.float32).astype(each.dtype) for each in saved)


_forward_results = jax.jit(forward.reference, static_argnums=0)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    rng, sizes = np.random.default_rng(0), (400, 390, 1)
    return [
        # Prompts without context, then padding.
        example(signature, rng, sizes, [35, 0, 350, 1], [0, 35, 35, 385], [35, 0, 350, 1], [0, 0, 0, 0]),
        # Context that is partly causal, absent, wholly visible, and out of the first rows' reach; unread keys.
        example(signature, rng, sizes, [130, 13, 138, 119], [0, 0, 3, 190], [250, 0, 260, 100], [120, 0, 260, -20]),
    ]
