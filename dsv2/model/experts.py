"""The feed-forward half of a layer: one gated MLP, or a few routed experts beside the shared ones."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

import dsv2_kernels as ops
from dsv2.config import Config
from dsv2.model.capture import Recorder
from dsv2.model.layers import Init, Layer, Linear, effective_weight, fold_norm, is_stock, project
from dsv2.model.module import Module
from dsv2.model.sharding import AXES, COLUMN_PARALLEL, REPLICATED, ROW_PARALLEL, on_each_device
from dsv2.model.tap import take_offered
from dsv2_kernels.formulas import matmul

_UP, _DOWN = P("expert", "tensor", None), P("expert", None, "tensor")


class MLP(Module):
    def __init__(self, hidden: int, width: int, init: Init) -> None:
        self.gate_proj = Linear(hidden, width, init, COLUMN_PARALLEL)
        self.up_proj = Linear(hidden, width, init, COLUMN_PARALLEL)
        self.down_proj = Linear(width, hidden, init, ROW_PARALLEL)

    def __call__(
        self, x: Float[Array, "... hidden"], norm: Layer | None = None, residual: Array | None = None
    ) -> Float[Array, "... hidden"]:
        [inner] = project(x.reshape(-1, x.shape[-1]), self.gate_proj, self.up_proj, norm=norm, gated=True)
        return project(inner, self.down_proj, residual=residual)[0].reshape(x.shape)


class Experts(Module):
    """The routed experts' gated MLPs, stacked: each weight is [experts, out, in]."""

    def __init__(self, count: int, hidden: int, width: int, init: Init) -> None:
        self.mesh = init.mesh
        self.gate_proj = init.normal((count, width, hidden), _UP)
        self.up_proj = init.normal((count, width, hidden), _UP)
        self.down_proj = init.normal((count, hidden, width), _DOWN)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        ids: Int[Array, "tokens k"],
        weights: Float[Array, "tokens k"],
        residual: Float[Array, "tokens hidden"],
        shared: tuple[Array, Array, Array] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        stacks = self.gate_proj[...], self.up_proj[...], self.down_proj[...]
        if self.mesh is None:
            return ops.experts(x, ids, weights, *stacks, shared=shared, residual=residual)

        def local(x: Array, ids: Array, weights: Array, *stacks: Array) -> Array:
            # Other devices' experts fall outside this device's range of ids, and the operation skips them.
            first = jax.lax.axis_index("expert") * len(stacks[0])
            return jax.lax.psum(ops.experts(x, ids - first, weights, *stacks).astype(jnp.float32), AXES)

        routed = on_each_device(self.mesh, local, (REPLICATED, REPLICATED, REPLICATED, _UP, _UP, _DOWN), REPLICATED)
        return (residual + routed(x, ids, weights, *stacks)).astype(x.dtype)


class MoE(Module):
    def __init__(self, config: Config, init: Init) -> None:
        self.rule, self.mesh = config.router, init.mesh
        hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        self.gate = Linear(hidden, count, init)
        if config.router.scoring == "sigmoid":
            self.gate.e_score_correction_bias = init.constant(count, 0.0, jnp.float32)  # type: ignore[attr-defined]
        self.experts = Experts(count, hidden, width, init)
        self.shared_experts = MLP(hidden, config.n_shared_experts * width, init) if config.n_shared_experts else None

    def __call__(
        self,
        x: Float[Array, "... hidden"],
        norm: Layer | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
        live: Bool[Array, " tokens"] | None = None,
        record: Recorder | None = None,
    ) -> Float[Array, "... hidden"]:
        """residual + experts(norm(x)). Rows that are not `live` choose no expert."""
        rows = x.reshape(-1, x.shape[-1])
        tap = take_offered(len(rows))
        router = effective_weight(self.gate, "the router's gate", rows.shape[-1], _router_dtype(self.gate, x.dtype))
        normed, ids, weights = self._choose(rows, router, norm, live if tap is None else tap.layout.live)
        if tap is not None:
            logits = cache(lambda: matmul(normed, router, jnp.float32))  # The kernel does not give them back.
            tap.record("router_logits", logits)
            chosen, ids = ids, tap("experts", ids)
            if tap.changes("experts"):
                ids, weights = self._reweigh(logits(), ids, chosen, weights)
            weights = tap("expert_weights", weights)
        elif record is not None:
            record("experts", lambda: ids)
            record("expert_weights", lambda: weights)
        return self._mix(normed, ids, weights, jnp.zeros_like(rows) if residual is None else residual).reshape(x.shape)

    def _choose(self, x: Array, router: Array, norm: Layer | None, live: Array | None) -> tuple[Array, ...]:
        inputs, gain, eps = fold_norm(x, norm)

        def choose(x: Array, router: Array, bias: Array | None, gain: Array | None, live: Array) -> tuple[Array, ...]:
            return tuple(ops.choose_experts(x, router, bias, self.rule, norm=gain, eps=eps, live=live))

        bias = _selection_bias(self.gate)
        return on_each_device(self.mesh, choose, REPLICATED, REPLICATED)(inputs, router, bias, gain, live)

    def _reweigh(self, logits: Array, ids: Array, chosen: Array, weights: Array) -> tuple[Array, Array]:
        """Where `ids` are not those that the router had `chosen`, the weights that its rule gives them. -1 is none."""
        scores = jax.nn.softmax(logits) if self.rule.scoring == "softmax" else jax.nn.sigmoid(logits)
        # A compiled program cannot raise, and would skip an expert that does not exist: it gets a weight of NaN.
        unknown = (ids < -1) | (ids >= logits.shape[1])
        ids = jnp.where(unknown, 0, ids)
        shares = jnp.where(ids < 0, 0, jnp.take_along_axis(scores, ids, axis=1))
        if self.rule.renormalise:
            total = shares.sum(-1, keepdims=True)
            shares /= jnp.where(total > 0, total, 1)
        weights = jnp.where((ids != chosen).any(-1, keepdims=True), shares * self.rule.scale, weights)
        return ids, jnp.where(unknown, jnp.nan, weights)

    def _mix(self, x: Array, ids: Array, weights: Array, residual: Array) -> Array:
        if (shared := self.shared_experts) is None:
            return self.experts(x, ids, weights, residual)
        if self.mesh is None and type(shared) is MLP and is_stock(shared.gate_proj, shared.up_proj, shared.down_proj):
            matrices = shared.gate_proj.weight[...], shared.up_proj.weight[...], shared.down_proj.weight[...]
            return self.experts(x, ids, weights, residual, matrices)
        return self.experts(x, ids, weights, (residual + shared(x)).astype(x.dtype))


def _router_dtype(gate: Any, usual: jnp.dtype) -> jnp.dtype:
    """A float32 router in a 16-bit model stays float32 under an adapter."""
    return next((node.weight.dtype for _, node in nnx.iter_graph(gate) if isinstance(node, Linear)), usual)


def _selection_bias(gate: Any) -> Float[Array, " experts"] | None:
    """Checkpoints keep the bias on the gate, which a user may have wrapped in an adapter."""
    found = (node[...] for path, node in nnx.iter_graph(gate) if path[-1:] == ("e_score_correction_bias",))
    return next(found, None)
