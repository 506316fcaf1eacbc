"""An operation's call is a JAX primitive that becomes a kernel when it is lowered.

A tracer has no device, and lowering is the first moment at which the platform is known. So tracing and `eval_shape`
probe nothing, identical layers select once, and the compiled program holds the chosen kernel and nothing else.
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
from dsv2_platforms.primitives import Function, gradients_of, map_in_a_loop, moving_among, of_some
from dsv2_platforms.selection import Selection, absent
from dsv2_platforms.specification import Backward, Specification
from dsv2_platforms.tangent import Tangent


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
    wide = jax.enable_x64.value
    if selection.serving()[0] is not site.operation.portable:
        program = functools.partial(meshes.unpartitioned, program, ctx.avals_out)
        types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
        wide = any(each.dtype.itemsize > 4 for each in types)
    # The kernel is traced as it was in its probe, where no array varied over a mesh and Python's numbers had 32 bits.
    ctx = ctx.replace(avals_in=[aval.update(manual_axis_type=meshes.UNVARYING) for aval in ctx.avals_in])
    with jax.enable_x64(wide):
        return mlir.lower_fun(lambda *leaves: jax.tree.leaves(program(*leaves)))(_with_devices(ctx), *operands)


@functools.lru_cache(maxsize=1024)
def _eager(site: _Site) -> Any:
    return jax.jit(lambda *leaves: _kernel.bind(*leaves, site=site))


def _evaluate(*leaves: Any, site: _Site) -> Any:
    with jax.disable_jit(False):
        return _eager(site)(*leaves)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, site: _Site) -> tuple[Any, Any]:
    """Values come from the selected candidate, and derivatives from the portable one, recomputed when needed."""
    moving = moving_among(tangents)
    moved, portable, mesh = [tangents[index] for index in moving], site.portable(), meshes.mesh_under(primals)
    if mesh and mesh.explicit_axes:  # JAX cannot type every backward pass on those.
        portable = functools.partial(meshes.unpartitioned, portable, site.results)

    def formula(inputs: Sequence[Any]) -> list[Any]:
        return jax.tree.leaves(portable(*inputs))

    if site.operation.backward and not mesh:  # XLA can partition the formula, and no kernel.
        return _with_own_backward(site, site.operation.backward, formula, moving, *meshes.vary_alike((primals, moved)))
    recomputed = jax.checkpoint(of_some(formula, primals, moving))
    _, slopes = jax.jvp(recomputed, [primals[index] for index in moving], moved)
    return _kernel.bind(*primals, site=site), [
        slope if jnp.issubdtype(result.dtype, jnp.inexact) else ad.Zero(result.to_tangent_aval())
        for slope, result in zip(slopes, site.results, strict=True)
    ]


def _with_own_backward(
    site: _Site, backward: Backward[Any], formula: Function, moving: list[int], primals: Sequence[Any], moved: list[Any]
) -> tuple[Any, Any]:
    """The same, except for reverse mode. That may be traced long after the call, whose choices must still hold."""
    unflatten = site.arguments.unflatten
    with choices.context(site.choices):
        results, saved = backward.forward(site.signature, *unflatten(primals))
    (results, results_tree), (saved, saved_tree) = jax.tree.flatten(results), jax.tree.flatten(saved)
    wanted = tuple(any(jax.tree.leaves(each)) for each in unflatten([i in moving for i in range(len(primals))]))

    def pull(inputs: Sequence[Any], saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        arrays, kept = unflatten(inputs), jax.tree.unflatten(saved_tree, saved)
        given = jax.tree.unflatten(results_tree, cotangents)
        with choices.context(site.choices):
            return gradients_of(moving, arrays, backward.pull(site.signature, arrays, kept, given, wanted))

    tangent = Tangent(formula, pull, len(primals), moving, tuple(each.to_tangent_aval() for each in site.results))
    return results, tangent(*primals, *saved, *moved)


_kernel.def_impl(_evaluate)
ad.primitive_jvps[_kernel] = _differentiate
batching.primitive_batchers[_kernel] = functools.partial(map_in_a_loop, _kernel)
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
