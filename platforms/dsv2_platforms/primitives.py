"""The rules that this package's JAX primitives have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dsv2_platforms import meshes

type Function = Callable[[Sequence[Any]], list[Any]]  # From flat arrays to flat arrays.


def moving_among(tangents: Sequence[Any]) -> list[int]:
    return [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]


def of_some(function: Function, inputs: Sequence[Any], moving: Sequence[int]) -> Callable[..., list[Any]]:
    """`function` of the inputs that are `moving`, with the others fixed."""

    def of_moving(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        return function([moved.get(index, fixed) for index, fixed in enumerate(inputs)])

    return of_moving


def slopes(function: Function, inputs: Sequence[Any], moving: Sequence[int], tangents: Sequence[Any]) -> list[Any]:
    """The results' tangents, from those of the inputs that are `moving`."""
    return jax.jvp(of_some(function, inputs, moving), [inputs[index] for index in moving], list(tangents))[1]


def gradients_of(wanted: Sequence[int], arguments: tuple[Any, ...], gradients: Sequence[Any]) -> list[Any]:
    """Those of some of the arguments' leaves. `gradients` has one for each argument, in which None stands for zeros."""
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    flat = tree.flatten_up_to(jax.tree.broadcast(tuple(gradients), arguments, is_leaf=lambda part: part is None))
    return [jnp.zeros_like(leaves[index]) if flat[index] is None else flat[index] for index in wanted]


def map_in_a_loop(
    primitive: core.Primitive, leaves: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """`vmap` is a loop, since a kernel is proven only for the ranks of its examples."""
    mapped = {index: jnp.moveaxis(leaves[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}

    def one(rows: dict[int, Any]) -> Any:
        return primitive.bind(*(rows.get(index, whole) for index, whole in enumerate(leaves)), **params)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def ruled_primitive(name: str) -> core.Primitive:
    """A primitive whose parameter `rule` has its `run` and the types of its `results`. It has no derivative yet."""

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, rule: Any) -> Any:
        ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=meshes.UNVARYING) for aval in ctx.avals_in])
        return mlir.lower_fun(lambda *inputs: rule.run(inputs))(ctx, *operands)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, rule: rule.results)
    primitive.def_impl(lambda *inputs, rule: rule.run(inputs))
    batching.primitive_batchers[primitive] = partial(map_in_a_loop, primitive)
    mlir.register_lowering(primitive, lower)
    return primitive
