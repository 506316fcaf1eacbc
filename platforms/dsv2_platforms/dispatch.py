"""An operation's call is a JAX primitive that becomes a kernel when it is lowered.

A tracer has no device, and lowering is the first moment at which the platform is known. So tracing and `eval_shape`
probe nothing, identical layers select once, and the compiled program holds the chosen kernel and nothing else.

`with_backward`, at the end, is how a portable candidate brings a backward pass of its own.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from dsv2_platforms import children, choices, meshes, usage
from dsv2_platforms.candidate import Candidate, Target
from dsv2_platforms.choices import Choices
from dsv2_platforms.devices import PLATFORMS, Device, attached, describe
from dsv2_platforms.in_process import in_background
from dsv2_platforms.selection import Selection, absent
from dsv2_platforms.specification import Specification


@dataclass(frozen=True, repr=False)
class _Site:
    """All that is static about one call."""

    operation: Specification[Any]
    signature: Any
    choices: Choices
    arguments: Any  # the structure of the arrays
    results: tuple[Any, ...] = ()  # the types of the results

    def __repr__(self) -> str:
        return f"{self.operation.name}:{self.signature}"

    def selection(self, device: Device, across_hosts: bool = False) -> Selection:
        return Selection(self.operation, self.signature, device, self.choices, across_hosts)

    def portable(self) -> Any:
        """The candidate that gives the results' types and the derivatives."""
        device = self.choices.assumption.device if self.choices.assumption else describe()
        return _program(self.operation, self.operation.portable, Target(device), self.signature, self.arguments)

    def serve(self, selection: Selection) -> Any:
        candidate, target = selection.serving()
        served = usage.Served(self.operation.name, self.signature, candidate.name, target.device.platform)
        usage.record(served, self.choices.watchers)
        return _program(self.operation, candidate, target, self.signature, self.arguments)


@functools.lru_cache(maxsize=1024)
def _program(
    operation: Specification[Any], candidate: Candidate[Any], target: Target, signature: Any, arguments: Any
) -> Any:
    def kernel(*leaves: Any) -> Any:
        return operation.runner(candidate)(target, signature, *jax.tree.unflatten(arguments, leaves))

    return jax.jit(kernel, inline=True)


_kernel = core.Primitive("dsv2_kernel")
_kernel.multiple_results = True
_kernel.def_abstract_eval(lambda *_, site: site.results)

# Calls that were traced and may soon be lowered. The first lowering starts all their probes together.
_recent: collections.deque[_Site] = collections.deque(maxlen=1024)


def call(operation: Specification[Any], signature: Any, arrays: tuple[Any, ...]) -> Any:
    return meshes.as_laid_out(_caller(operation, signature), *jax.tree.map(jnp.asarray, arrays))


@functools.lru_cache(maxsize=1024)
def _caller(operation: Specification[Any], signature: Any) -> Callable[..., Any]:
    """The same function each time, so that an eager call on a mesh compiles only once."""
    return functools.partial(_bind, operation, signature)


def _bind(operation: Specification[Any], signature: Any, *arrays: Any) -> Any:
    leaves, arguments = jax.tree.flatten(arrays)
    site = _Site(operation, signature, choices.current_choice(), arguments)
    assumption = site.choices.assumption
    with jax.named_scope(operation.name):
        if assumption and assumption.interpret:  # The interpreters' callbacks are effects that the trace must see.
            return site.serve(site.selection(assumption.device))(*leaves)
        if not assumption:
            _recent.append(site)
        traced = site.portable().trace(*leaves)
        results = _kernel.bind(*leaves, site=replace(site, results=tuple(traced.jaxpr.out_avals)))
    return jax.tree.unflatten(traced.out_tree, results)


def _probe_ahead(device: Device) -> None:
    waiting: dict[_Site, None] = {}
    with contextlib.suppress(IndexError):
        while True:
            waiting[replace(_recent.popleft(), arguments=None)] = None
    if device.platform != "cpu" and children.parallelism(device) > 1:
        for site in waiting:
            in_background(functools.partial(getattr, site.selection(device), "selected"))


def _spans_all_hosts(ctx: mlir.LoweringRuleContext) -> bool:
    axes: Any = ctx.module_context.axis_context
    devices = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else getattr(axes, "num_devices", 1)
    return jax.process_count() > 1 and devices == jax.device_count()


def _with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """JAX names a program's devices only if it sees a primitive that asks for them, and ours hides those of cuDNN.

    All that they need to learn is that there is only one. On several, kernels are called inside `shard_map`.
    """
    axes = ctx.module_context.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.device_assignment is not None or axes.num_devices != 1:
        return ctx
    named = replace(axes, device_assignment=(jax.local_devices()[0],))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=named))


def _lower(platform: str | None, ctx: mlir.LoweringRuleContext, *operands: Any, site: _Site) -> Any:
    if site.choices.assumption:
        selection = site.selection(site.choices.assumption.device)
    else:
        platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
        if not (devices := attached(platform)):
            raise absent(site.operation, platform)
        selection = site.selection(describe(devices[0]), _spans_all_hosts(ctx))
        _probe_ahead(selection.device)
    program = site.serve(selection)
    if any(verdict.transient for verdict in selection.found.values()):
        _eager.cache_clear()  # The next call should try the better candidate again.
    if selection.serving()[0] is not site.operation.portable:
        program = functools.partial(meshes.unpartitioned, program, ctx.avals_out)
    # The kernel is traced as it was in its probe, where no array varied over a mesh.
    ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=meshes.UNVARYING) for aval in ctx.avals_in])
    return mlir.lower_fun(lambda *leaves: jax.tree.leaves(program(*leaves)))(_with_devices(ctx), *operands)


@functools.lru_cache(maxsize=1024)
def _eager(site: _Site) -> Any:
    return jax.jit(lambda *leaves: _kernel.bind(*leaves, site=site))


def _evaluate(*leaves: Any, site: _Site) -> Any:
    with jax.disable_jit(False):
        return _eager(site)(*leaves)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, site: _Site) -> tuple[Any, Any]:
    """Values come from the selected candidate, and derivatives from the portable one, recomputed when needed."""
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    formula = site.portable()
    if (mesh := meshes.mesh_under(primals)) and mesh.explicit_axes:  # JAX cannot type every backward pass on those.
        formula = functools.partial(meshes.unpartitioned, formula, site.results)

    @jax.checkpoint
    def portable(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        return jax.tree.leaves(formula(*(moved.get(index, fixed) for index, fixed in enumerate(primals))))

    _, slopes = jax.jvp(portable, [primals[index] for index in moving], [tangents[index] for index in moving])
    return _kernel.bind(*primals, site=site), [
        slope if jnp.issubdtype(result.dtype, jnp.inexact) else ad.Zero(result.to_tangent_aval())
        for slope, result in zip(slopes, site.results, strict=True)
    ]


def _map(
    primitive: core.Primitive, leaves: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """`vmap` is a loop, since a kernel is proven only for the ranks of its examples."""
    mapped = {index: jnp.moveaxis(leaves[index], axis, 0) for index, axis in enumerate(axes) if axis is not None}

    def one(rows: dict[int, Any]) -> Any:
        return primitive.bind(*(rows.get(index, whole) for index, whole in enumerate(leaves)), **params)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


_kernel.def_impl(_evaluate)
ad.primitive_jvps[_kernel] = _differentiate
batching.primitive_batchers[_kernel] = functools.partial(_map, _kernel)
for _platform in (None, *PLATFORMS):
    mlir.register_lowering(_kernel, functools.partial(_lower, _platform), platform=_platform)


type Call = tuple[Specification[Any], Any, tuple[Any, ...]]  # An operation, a signature and the arrays' types.


def _calls(jaxpr: Any) -> Iterator[Call]:
    for equation in jaxpr.eqns:
        if equation.primitive is _kernel:
            site = equation.params["site"]
            yield site.operation, site.signature, site.arguments.unflatten([each.aval for each in equation.invars])
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls(inner)


def traced_calls(function: Callable[..., Any], *arguments: Any) -> list[Call]:
    """Every call of an operation that a function makes, in order. It is traced, and nothing is probed."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    _recent.clear()
    return list(_calls(jaxpr))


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
            gradients = tuple(backward(given, jax.tree.unflatten(out_tree, cotangents)))
            flat = tree.flatten_up_to(jax.tree.broadcast(gradients, given, is_leaf=lambda part: part is None))
            return [jnp.zeros_like(inputs[index]) if flat[index] is None else flat[index] for index in wanted]

        def run(inputs: Sequence[Any]) -> list[Any]:
            return jax.tree.leaves(function(*jax.tree.unflatten(tree, inputs)))

        return jax.tree.unflatten(out_tree, _smooth.bind(*leaves, rule=_Rule(run, pull, types)))

    return call


@dataclass(frozen=True, eq=False, repr=False)
class _Rule:
    """A function of arrays and its backward pass. Each of its two derivatives is again such a pair.

    Their backward passes need no reverse mode, because a Hessian is symmetric: each is a forward derivative of `pull`.
    """

    run: Callable[[Sequence[Any]], list[Any]]
    pull: Callable[[Sequence[int], Sequence[Any], Sequence[Any]], list[Any]]  # Which gradients, inputs, cotangents.
    results: tuple[Any, ...]

    def tangent(self, count: int, moving: Sequence[int]) -> "_Rule":
        """From the `count` inputs and the tangents of those that are `moving`, the results' tangents."""

        def pull(wanted: Sequence[int], both: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            inputs, tangents = both[:count], both[count:]
            linear = [moving[index - count] for index in wanted if index >= count]
            curved = self._hessian_product(wanted, inputs, cotangents, moving, tangents)
            return [*curved, *(self.pull(linear, inputs, cotangents) if linear else ())]

        return _Rule(lambda both: _slopes(self.run, both[:count], moving, both[count:]), pull, self.results)

    def gradient(self, inputs: Sequence[Any], of: Sequence[int]) -> "_Rule":
        """From inputs like these and the results' cotangents, the gradients `of` some of the inputs."""
        count = len(inputs)

        def pull(wanted: Sequence[int], both: Sequence[Any], directions: Sequence[Any]) -> list[Any]:
            inputs, cotangents = both[:count], both[count:]
            linear = [index - count for index in wanted if index >= count]
            slopes = _slopes(self.run, inputs, of, directions) if linear else []
            return [*self._hessian_product(wanted, inputs, cotangents, of, directions), *(slopes[i] for i in linear)]

        types = tuple(jax.typeof(inputs[index]) for index in of)
        return _Rule(lambda both: self.pull(of, both[:count], both[count:]), pull, types)

    def _hessian_product(
        self, wanted: Sequence[int], inputs: Sequence[Any], cotangents: Any, moving: Sequence[int], tangents: Any
    ) -> list[Any]:
        own = [index for index in wanted if index < len(inputs)]
        return _slopes(lambda moved: self.pull(own, moved, cotangents), inputs, moving, tangents) if own else []


def _slopes(
    function: Callable[[list[Any]], list[Any]], inputs: Sequence[Any], moving: Sequence[int], tangents: Sequence[Any]
) -> list[Any]:
    def of_moving(*values: Any) -> list[Any]:
        moved = dict(zip(moving, values, strict=True))
        return function([moved.get(index, fixed) for index, fixed in enumerate(inputs)])

    return jax.jvp(of_moving, [inputs[index] for index in moving], list(tangents))[1]


def _smooth_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: _Rule) -> tuple[Any, Any]:
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    slopes = _smooth.bind(*primals, *(tangents[index] for index in moving), rule=rule.tangent(len(primals), moving))
    return _smooth.bind(*primals, rule=rule), slopes


def _smooth_transpose(cotangents: Sequence[Any], *operands: Any, rule: _Rule) -> list[Any]:
    """The function is linear in the operands that are not given, so any value will do for them."""
    wanted = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    inputs = [ad.instantiate_zeros(ad.Zero(each.aval)) if ad.is_undefined_primal(each) else each for each in operands]
    found = _smooth.bind(*inputs, *map(ad.instantiate_zeros, cotangents), rule=rule.gradient(inputs, wanted))
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(index) for index in range(len(operands))]


def _lower_smooth(ctx: mlir.LoweringRuleContext, *operands: Any, rule: _Rule) -> Any:
    ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=meshes.UNVARYING) for aval in ctx.avals_in])
    return mlir.lower_fun(lambda *inputs: rule.run(inputs))(ctx, *operands)


_smooth = core.Primitive("dsv2_with_backward")
_smooth.multiple_results = True
_smooth.def_abstract_eval(lambda *_, rule: rule.results)
_smooth.def_impl(lambda *inputs, rule: rule.run(inputs))
ad.primitive_jvps[_smooth] = _smooth_jvp
ad.primitive_transposes[_smooth] = _smooth_transpose
batching.primitive_batchers[_smooth] = functools.partial(_map, _smooth)
mlir.register_lowering(_smooth, _lower_smooth)
