"""The derivative of a call whose operation has a backward pass.

JAX gets reverse mode by transposing the linear map from the inputs' tangents to the results'. Here that map is one
primitive, and its transpose is the backward pass. All else that can be done with it, which is forward mode and the
higher derivatives, comes from the portable formula.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import ad

from dsv2_platforms.primitives import Function, moving_among, of_some, ruled_primitive, slopes


@dataclass(frozen=True, eq=False, repr=False)
class Tangent:
    """Its operands are a call's inputs, what its forward pass saved, and the tangents of the `moving` inputs."""

    formula: Function
    # From the inputs, what was saved and the results' cotangents, the gradients of the moving inputs.
    pull: Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], list[Any]]
    inputs: int
    moving: Sequence[int]
    results: tuple[Any, ...]

    def __call__(self, *operands: Any) -> list[Any]:
        return _tangent.bind(*operands, rule=self)

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return slopes(self.formula, operands[: self.inputs], self.moving, operands[-len(self.moving) :])

    def pull_by_formula(self, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        _, pull = jax.vjp(of_some(self.formula, inputs, self.moving), *(inputs[index] for index in self.moving))
        return list(pull(list(cotangents)))


def _differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, rule: Tangent) -> tuple[Any, Any]:
    moving = moving_among(tangents)
    primals, moved = ([each[index] for index in moving] for each in (operands, tangents))
    return jax.jvp(of_some(rule.run, operands, moving), primals, moved)


def _transpose(cotangents: Sequence[Any], *operands: Any, rule: Tangent) -> list[Any]:
    @jax.custom_jvp
    def pull(inputs: Sequence[Any], cotangents: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
        return rule.pull(inputs, saved, cotangents)

    # What was saved follows from the inputs, so the formula has no use for it.
    pull.defjvp(lambda primals, tangents: jax.jvp(rule.pull_by_formula, primals[:2], tangents[:2]))
    known, linear = operands[: -len(rule.moving)], operands[-len(rule.moving) :]
    gradients = pull(known[: rule.inputs], [ad.instantiate_zeros(each) for each in cotangents], known[rule.inputs :])
    asked = map(ad.is_undefined_primal, linear)
    return [None] * len(known) + [each if wanted else None for each, wanted in zip(gradients, asked, strict=True)]


_tangent = ruled_primitive("dsv2_tangent")
ad.primitive_jvps[_tangent] = _differentiate
ad.primitive_transposes[_tangent] = _transpose
