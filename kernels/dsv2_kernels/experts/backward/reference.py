"""The specification of `experts_backward`, and the inputs on which candidates are held to it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from dsv2_kernels.experts import reference as forward
from dsv2_kernels.experts.reference import Mlp
from dsv2_kernels.quantised import Formats, Quantised

type Gradients = tuple[Array, Array, tuple[Array | None, ...]]  # Of x, of the choices' weights, and of each stack.


@dataclass(frozen=True)
class Signature:
    dtype: str
    hidden: int
    width: int
    top_k: int
    trained: bool = False  # Whether the gradients of the plain stacks among gate, up and down are wanted.
    formats: Formats = None

    @property
    def forward(self) -> forward.Signature:
        return forward.Signature(self.dtype, self.hidden, self.width, self.top_k, formats=self.formats)

    def moving(self, stacks: Mlp) -> tuple[Any, ...]:
        """The stacks that get a gradient, and None for the others."""
        return tuple(stack if self.trained and not isinstance(stack, Quantised) else None for stack in stacks)


def reference(
    signature: Signature,
    x: Float[Array, "tokens hidden"],
    ids: Int[Array, "tokens top_k"],
    weights: Float[Array, "tokens top_k"],
    stacks: Mlp,
    d_out: Float[Array, "tokens hidden"],
) -> Gradients:
    """JAX's own derivative of the forward reference."""

    def routed(x: Array, weights: Array, moving: tuple[Any, ...]) -> Array:
        gate, up, down = (fixed if own is None else own for own, fixed in zip(moving, stacks, strict=True))
        wide = x.astype(np.float32)  # So that its gradient is summed before it is rounded.
        return forward.reference(signature.forward, wide, ids, weights, gate, up, down, None, None).astype(x.dtype)

    return jax.vjp(routed, x, weights, signature.moving(stacks))[1](d_out)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """Groups of several tiles, of part of one and of none, with repeated ids, ids out of range and an idle token."""
    stacks = forward.examples(signature.forward)[0][3:6]
    rng, tokens = np.random.default_rng(0), -(-600 // signature.top_k)
    x, d_out = rng.standard_normal((2, tokens, signature.hidden)).astype(signature.dtype)
    weights = rng.uniform(0.1, 0.5, (tokens, signature.top_k)).astype(np.float32)
    ids = rng.choice(np.array([-1, 0, 2, 3, 4], np.int32), (tokens, signature.top_k), p=[0.1, 0.05, 0.55, 0.25, 0.05])
    ids[tokens // 2] = -1
    return [(x, ids, weights, stacks, d_out)]
