"""Weights, projections and norms, and the rule that lets a user replace any of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import dsv2_kernels as ops
from dsv2.errors import Error
from dsv2.model.module import Module
from dsv2.model.sharding import COLUMN_PARALLEL, REPLICATED, ROW_PARALLEL, SHARDED, on_each_device, placement
from dsv2_kernels.formulas import rms_norm
from dsv2_kernels.quantised import Quantised, unpacked

type Layer = Callable[[Array], Array]


@dataclass(frozen=True)
class Init:
    """Makes weights where they belong on the mesh. With no `rngs` it makes only their shapes."""

    dtype: jnp.dtype
    rngs: nnx.Rngs | None
    mesh: Mesh | None

    def normal(self, shape: tuple[int, ...], spec: PartitionSpec = REPLICATED, std: float | None = None) -> nnx.Param:
        sharding = placement(self.mesh, spec)
        if self.rngs is None:
            return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding))
        return nnx.Param(_sampler(shape, self.dtype, sharding)(self.rngs.params(), std or shape[-1] ** -0.5))

    def constant(self, size: int, value: float, dtype: DTypeLike | None = None) -> nnx.Param:
        dtype, sharding = dtype or self.dtype, placement(self.mesh)
        if self.rngs is None:
            return nnx.Param(jax.ShapeDtypeStruct((size,), dtype, sharding=sharding))
        return nnx.Param(jnp.full(size, value, dtype, device=sharding))


@cache
def _sampler(shape: tuple[int, ...], dtype: jnp.dtype, sharding: NamedSharding | None) -> Callable[..., Array]:
    # Compiled, so that no device ever holds a float32 or unsharded copy.
    return jax.jit(lambda key, std: (std * jax.random.normal(key, shape)).astype(dtype), out_shardings=sharding)


class QuantisedWeight(nnx.Variable):
    """Holds a `Quantised` in a weight's place. It is no `nnx.Param`, so `nnx.grad` and optimisers leave it alone."""


def whole_weights(tree: Any) -> list[Any]:
    """The tree's leaves, with each quantised weight as one in place of its arrays."""
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Quantised))


class Linear(Module):
    """x ↦ x·weightᵀ, in `out_dtype` if that is given. `weight` is stored [out, in], as checkpoints store it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        init: Init,
        spec: PartitionSpec = REPLICATED,
        out_dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features, self.out_features, self.out_dtype = in_features, out_features, out_dtype
        self.mesh, self.spec = init.mesh, spec
        self.weight = init.normal((out_features, in_features), spec)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        rows = x.reshape(-1, self.in_features).astype(self.weight.dtype)
        [y] = _fused(rows, [self], dtype=self.out_dtype)
        return y.reshape(*x.shape[:-1], self.out_features)


class Embedding(Module):
    """A row for each token. `project` takes it as the output head of a model with tied embeddings."""

    def __init__(self, width: int, vocabulary: int, init: Init, std: float | None) -> None:
        self.mesh, self.spec = init.mesh, COLUMN_PARALLEL
        self.weight = init.normal((vocabulary, width), COLUMN_PARALLEL, std)

    def __call__(self, tokens: Int[Array, "..."]) -> Float[Array, "... width"]:
        # A compiled program cannot raise: an id outside the vocabulary gives NaN, not some other token's row.
        weight = self.weight[...]
        if self.mesh is None:
            return weight.at[tokens].get(mode="fill", wrap_negative_indices=False)

        # Left to itself, XLA would gather the whole table on every GPU to look up a single token.
        def own_rows(part: Array, tokens: Array) -> Array:
            ids = tokens - jax.lax.axis_index("tensor") * len(part)
            return jax.lax.psum(part.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False), "tensor")

        rows = on_each_device(self.mesh, own_rows, (self.spec, REPLICATED), REPLICATED)(weight, tokens)
        return jnp.where(jnp.expand_dims((tokens >= 0) & (tokens < len(weight)), -1), rows, jnp.nan)


class RMSNorm(Module):
    def __init__(self, width: int, eps: float, init: Init) -> None:
        self.eps = eps
        self.weight = init.constant(width, 1.0)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return rms_norm(x, self.weight[...], self.eps)


class LayerNorm(Module):
    def __init__(self, width: int, eps: float, init: Init) -> None:
        self.eps = eps
        self.weight = init.constant(width, 1.0)
        self.bias = init.constant(width, 0.0)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x.astype(jnp.float32) - x.mean(-1, keepdims=True, dtype=jnp.float32)
        return (rms_norm(centred, self.weight[...], self.eps) + self.bias[...]).astype(x.dtype)


def is_stock(*modules: Any) -> bool:
    """Whether a kernel may read these modules' weights and skip calling them. A wrapper or subclass must be called."""
    return all(type(module) in (Linear, Embedding, RMSNorm) for module in modules)


def has_foreign_module(model: nnx.Module) -> bool:
    """Whether the model calls anything that a user has put into it."""
    called = (node for _, node in nnx.iter_graph(model) if callable(node) and not isinstance(node, nnx.Variable | Mesh))
    return any(not type(node).__module__.startswith("dsv2.") for node in called)


def fold_norm(x: Array, norm: Layer | None) -> tuple[Array, Array | None, float]:
    """The input, weight and epsilon with which a kernel applies `norm`; a replaced norm is applied here instead."""
    if isinstance(norm, RMSNorm) and is_stock(norm):
        return x, norm.weight[...], norm.eps
    return _normed(x, norm), None, 0.0


def project(
    x: Float[Array, "tokens in"],
    *projections: Any,
    norm: Layer | None = None,
    gated: bool = False,
    residual: Float[Array, "tokens out"] | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    """Each projection of norm(x), in one launch where it can be. `gated` gives silu(first)·second."""
    if is_stock(*projections):
        return _fused(x, list(projections), norm, gated, residual, dtype)
    normed = _normed(x, norm)
    return _finish([projection(normed) for projection in projections], gated, residual, dtype or x.dtype)


def _normed(x: Array, norm: Layer | None) -> Array:
    return x if norm is None else norm(x).astype(x.dtype)


def _finish(ys: Sequence[Array], gated: bool, residual: Array | None, dtype: DTypeLike) -> tuple[Array, ...]:
    """What follows the products, where no kernel has done it."""
    if gated:
        ys = [jax.nn.silu(ys[0].astype(jnp.float32)) * ys[1]]
    return tuple((y if residual is None else y + residual).astype(dtype) for y in ys)


def _fused(
    x: Array,
    linears: list[Linear],
    norm: Layer | None = None,
    gated: bool = False,
    residual: Array | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, ...]:
    mesh, specs = linears[0].mesh, tuple(linear.spec for linear in linears)
    weights = tuple(linear.weight[...] for linear in linears)
    if mesh is not None and (ROW_PARALLEL in specs or residual is not None or (gated and specs[0] != specs[1])):
        # No device has all that the norm, the gate or the residual needs, so they stay outside the kernel.
        normed = _normed(x, norm)
        ys = [_product(mesh, normed, weight, spec) for weight, spec in zip(weights, specs, strict=True)]
        return _finish(ys, gated, residual, dtype or x.dtype)

    x, gain, eps = fold_norm(x, norm)

    def kernel(x: Array, weights: tuple[Array, ...], gain: Array | None) -> tuple[Array, ...]:
        return ops.project(x, weights, norm=gain, eps=eps, gated=gated, residual=residual, dtype=dtype)

    outputs = tuple(SHARDED if spec == COLUMN_PARALLEL else REPLICATED for spec in specs[: 1 if gated else None])
    return on_each_device(mesh, kernel, (REPLICATED, specs, REPLICATED), outputs)(x, weights, gain)


def _product(mesh: Mesh, x: Array, weight: Array, spec: PartitionSpec) -> Float[Array, "tokens out"]:
    """x·weightᵀ in float32, for a weight of any layout."""

    def local(x: Array, weight: Array) -> Array:
        [y] = ops.project(x, [weight], dtype=jnp.float32)
        return jax.lax.psum(y, "tensor") if spec == ROW_PARALLEL else y

    inputs = SHARDED if spec == ROW_PARALLEL else REPLICATED, spec
    return on_each_device(mesh, local, inputs, SHARDED if spec == COLUMN_PARALLEL else REPLICATED)(x, weight)


def effective_weight(module: Any, name: str, in_features: int, dtype: DTypeLike) -> Float[Array, "out in"]:
    """The matrix that a projection multiplies by, adapters included, for the paths that absorb it."""
    if is_stock(module):
        return unpacked(module.weight[...])
    if any(path[-1:] == ("bias",) and isinstance(node, nnx.Variable) for path, node in nnx.iter_graph(module)):
        raise Error(f"{name} is used as a matrix, so a module that replaces it must be linear and have no bias")
    return module(jnp.eye(in_features, dtype=dtype)).T.astype(dtype)
