"""Reverse mode for a portable candidate whose loop JAX cannot reverse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import ad

from dsv2_platforms.primitives import Function, gradients_of, moving_among, ruled_primitive, slopes


def with_backward(function: Callable[..., Any], backward: Callable[[tuple[Any, ...], Any], Any]) -> Callable[..., Any]:
    """`function`, with `backward(arguments, cotangents)` as its reverse mode, and derivatives of every kind and order.

    Unlike `jax.custom_vjp`, this keeps forward mode. Both functions need only that, which JAX has even for a loop of
    unknown length, and neither may close over a traced array. Every result must be floating-point. `backward` gives a
    gradient for each argument, with None for any part that has none.
    """

    def call(*arguments: Any) -> Any:
        tree: Any
        leaves, tree = jax.tree.flatten(arguments)
        traced = jax.jit(function).trace(*arguments)
        out_tree, types = traced.out_tree, tuple(traced.jaxpr.out_avals)

        def pull(wanted: Sequence[int], inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            given = jax.tree.unflatten(tree, inputs)
            return gradients_of(wanted, given, backward(given, jax.tree.unflatten(out_tree, cotangents)))

        def run(inputs: Sequence[Any]) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(tree, inputs)))

        return jax.tree.unflatten(out_tree, _smooth.bind(*leaves, rule=_Rule(run, pull, types)))

    return call


@dataclass(frozen=True, eq=False, repr=False)
class _Rule:
    """A function of arrays and its backward pass. Each of its two derivatives is again such a pair.

    Their backward passes need no reverse mode, because a Hessian is symmetric: each is a forward derivative of `pull`.
    """

    run: Function
    pull: Callable[[Sequence[int], Sequence[Any], Sequence[Any]], list[Any]]  # Which gradients, inputs, cotangents.
    results: tuple[Any, ...]

    def tangent(self, count: int, moving: Sequence[int]) -> "_Rule":
        """From the `count` inputs and the tangents of those that are `moving`, the results' tangents."""

        def pull(wanted: Sequence[int], both: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            inputs, tangents = both[:count], both[count:]
            linear = [moving[index - count] for index in wanted if index >= count]
            curved = self._hessian_product(wanted, inputs, cotangents, moving, tangents)
            return [*curved, *(self.pull(linear, inputs, cotangents) if linear else ())]

        return _Rule(lambda both: slopes(self.run, both[:count], moving, both[count:]), pull, self.results)

    def gradient(self, inputs: Sequence[Any], of: Sequence[int]) -> "_Rule":
        """From inputs like these and the results' cotangents, the gradients `of` some of the inputs."""
        count = len(inputs)

        def pull(wanted: Sequence[int], both: Sequence[Any], directions: Sequence[Any]) -> list[Any]:
            inputs, cotangents = both[:count], both[count:]
            linear = [index - count for index in wanted if index >= count]
            moved = slopes(self.run, inputs, of, directions) if linear else []
            return [*self._hessian_product(wanted, inputs, cotangents, of, directions), *(moved[i] for i in linear)]

        types = tuple(jax.typeof(inputs[index]) for index in of)
        return _Rule(lambda both: self.pull(of, both[:count], both[count:]), pull, types)

    def _hessian_product(
        self, wanted: Sequence[int], inputs: Sequence[Any], cotangents: Any, moving: Sequence[int], tangents: Any
    ) -> list[Any]:
        own = [index for index in wanted if index < len(inputs)]
        return slopes(lambda moved: self.pull(own, moved, cotangents), inputs, moving, tangents) if own else []


def _smooth_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: _Rule) -> tuple[Any, Any]:
    moving = moving_among(tangents)
    moved = _smooth.bind(*primals, *(tangents[index] for index in moving), rule=rule.tangent(len(primals), moving))
    return _smooth.bind(*primals, rule=rule), moved


def _smooth_transpose(cotangents: Sequence[Any], *operands: Any, rule: _Rule) -> list[Any]:
    """The function is linear in the operands that are not given, so any value will do for them."""
    wanted = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    inputs = [ad.instantiate_zeros(ad.Zero(each.aval)) if ad.is_undefined_primal(each) else each for each in operands]
    found = _smooth.bind(*inputs, *map(ad.instantiate_zeros, cotangents), rule=rule.gradient(inputs, wanted))
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(index) for index in range(len(operands))]


_smooth = ruled_primitive("dsv2_with_backward")
ad.primitive_jvps[_smooth] = _smooth_jvp
ad.primitive_transposes[_smooth] = _smooth_transpose
