"""Low-rank adapters: a frozen projection's weight W acts as W + scale·(lora_a @ lora_b)ᵀ."""

import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model.edits import Edit
from dsv2.model.experts import Experts
from dsv2.model.layers import Linear
from dsv2.model.module import Module, modules
from dsv2.model.packing import whole_number
from dsv2.model.sharding import REPLICATED, placement
from dsv2.model.transformer import Model, abstract_model
from dsv2_kernels.formulas import contract, matmul
from dsv2_kernels.quantised import unpacked_after

STACKS = ("gate_proj", "up_proj", "down_proj")


class Update(NamedTuple):
    """One projection's adapter as plain data. For routed experts, both factors have a leading axis of experts."""

    a: Any  # [..., in, rank]
    b: Any  # [..., rank, out]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-1]

    def matrix(self, dtype: DTypeLike) -> Float[Array, "... out in"]:
        """What the adapter adds to the weight."""
        return contract("...ir,...ro->...oi", self.a.astype(dtype), (self.scale * self.b).astype(dtype))


class Frozen(nnx.Variable):
    """A weight under adapters. It is no `nnx.Param`, so `nnx.grad` and optimisers leave it alone."""


class LowRank(Module):
    """The two factors, laid out as `nnx.LoRA`'s are."""

    def __init__(self, update: Update, variable: type[nnx.Variable] = nnx.LoRAParam) -> None:
        self.lora_a, self.lora_b, self.scale = variable(update.a), variable(update.b), update.scale

    @property
    def update(self) -> Update:
        return Update(self.lora_a.get_value(), self.lora_b.get_value(), self.scale)


class LoRALinear(LowRank):
    def __init__(self, base_module: Linear, update: Update, variable: type[nnx.Variable] = nnx.LoRAParam) -> None:
        super().__init__(update, variable)
        self.base_module = base_module

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        y = self.base_module(x)
        a, b = self.lora_a[...].astype(y.dtype), (self.scale * self.lora_b[...]).astype(y.dtype)
        return y + matmul(matmul(x.astype(y.dtype), a.T), b.T)


class LoRAExperts(Module):
    """Routed experts with an adapter each, on some or all of their three projections.

    A call adds the updates to a copy of the weights, so the experts' kernels serve as they are, forward and backward.
    The backward pass makes that copy again, so none is kept for it.
    """

    def __init__(self, base_module: Experts) -> None:
        self.base_module = base_module
        self.gate_proj, self.up_proj, self.down_proj = (nnx.data(None) for _ in STACKS)

    def __call__(self, x: Float[Array, "tokens hidden"], ids: Int[Array, "tokens k"], *rest: Any) -> Array:
        return jax.checkpoint(LoRAExperts._call_merged)(self, x, ids, *rest)

    def _call_merged(self, x: Array, ids: Array, *rest: Any) -> Array:
        experts = jax.tree.map(lambda array: array, self.base_module)  # A copy that shares the arrays.
        count = len(experts.up_proj[...])
        needed: Any = ...
        if experts.mesh is None and ids.size < count:  # As in decoding: merge only the experts that were chosen.
            chosen = (ids >= 0) & (ids < count)
            needed = jnp.where(chosen, ids, 0).ravel()
            ids = jnp.where(chosen, jnp.arange(ids.size).reshape(ids.shape), -1)
        for name in STACKS:
            stack = getattr(experts, name)[...][needed]
            if (adapter := getattr(self, name)) is not None:
                # Tied to x, or XLA could merge all layers' weights first, and reduce all their gradients last.
                x, a, b = jax.lax.optimization_barrier((x, adapter.lora_a[needed], adapter.lora_b[needed]))
                stack = unpacked_after(x, stack) + Update(a, b, adapter.scale).matrix(x.dtype)
            setattr(experts, name, Frozen(stack))
        return experts(x, ids, *rest)


def add_lora(
    model: Model, targets: str | Iterable[str], *, rank: int = 8, alpha: float | None = None, rngs: nnx.Rngs
) -> Model:
    """Gives the named projections an adapter, freezes every other weight, and returns the same model.

    A target is the end of a projection's path, in which `*` is any text: "o_proj", "layers.3.self_attn.q_proj",
    "experts.*" for the routed experts. Updates are scaled by `alpha / rank`, which is 1 unless `alpha` is given.
    The factors are float32 `nnx.LoRAParam`s, and the model computes what it did until they are trained.
    """
    if not isinstance(model, Model):
        raise Error(f"add_lora takes a dsv2.Model, such as llm.model, not a {type(model).__name__}.")
    if not isinstance(rngs, nnx.Rngs):
        raise Error(f"rngs must be like nnx.Rngs(0), not {type(rngs).__name__}.")
    if (rank := whole_number(rank, "rank")) < 1:
        raise Error(f"rank must be at least 1, not {rank}.")
    scale = Fields({"alpha": alpha}).number("alpha", rank) / rank
    updates = {}
    for path, (*experts, outputs, inputs) in _targeted(model, targets).items():
        bound = 1 / math.sqrt(inputs)  # As PEFT starts.
        a = jax.random.uniform(rngs.params(), (*experts, inputs, rank), jnp.float32, -bound, bound)
        updates[path] = Update(a, jnp.zeros((*experts, rank, outputs), jnp.float32), scale)
    attach(model, updates)
    return model


def projection_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Each projection by the path that it has without adapters: [out, in], or [experts, out, in]."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path, module in modules(model).items():
        if isinstance(module, Linear):
            shapes[unwrapped(path)] = module.out_features, module.in_features
        elif isinstance(module, Experts):
            shapes |= {f"{unwrapped(path)}.{name}": getattr(module, name).get_raw_value().shape for name in STACKS}
    return shapes


def unwrapped(path: str) -> str:
    return path.replace(".base_module", "")


def updates_of(model: Model) -> dict[str, Update]:
    """The model's adapters by their projections' paths, `nnx.LoRA`s among them."""
    return {
        path: module.update if isinstance(module, LowRank) else Update(module.lora_a[...], module.lora_b[...], 1.0)
        for path, module in modules(model).items()
        if isinstance(module, LowRank | nnx.LoRA)
    }


def attach(model: Model, updates: Mapping[str, Update]) -> None:
    """Wraps these projections. The first adapters that a model gets freeze it. A refusal leaves it as it was."""
    check_free(model, updates)
    found = modules(model)
    if updates and not any(isinstance(module, LowRank) for module in found.values()):
        _freeze([model, *found.values()])
    for path, update in updates.items():
        owner, _, name = path.rpartition(".")
        update = _placed(update, model)
        if isinstance(base := found.get(path), Linear):
            variable = Frozen if _is_untrainable(model, path) else nnx.LoRAParam
            setattr(found.get(owner, model), name, LoRALinear(base, update, variable))
            continue
        if isinstance(experts := found[owner], Experts):
            found[owner] = found[owner.removesuffix(".experts")].experts = LoRAExperts(experts)
        setattr(found[owner], name, LowRank(update))


def check_free(model: Model, paths: Iterable[str]) -> None:
    """Refuses a path that holds anything but one of the model's own projections, with no adapter yet."""
    found = modules(model)
    for path in paths:
        owner, _, name = path.rpartition(".")
        is_stack = name in STACKS and isinstance(found.get(owner), Experts | LoRAExperts)
        if isinstance(found.get(path), LowRank | nnx.LoRA):
            raise Error(f"{path} already has an adapter. To merge it, save the model with format='safetensors'.")
        if not (is_stack or isinstance(found.get(path), Linear)):
            raise Error(f"{path} cannot take an adapter: it is not one of the model's own projections.")


def _freeze(owners: Collection[nnx.Module]) -> None:
    """Edits are left as they are: they belong to the caller, who may have given them to other models too."""
    in_edits = {id(node) for edit in owners if isinstance(edit, Edit) for _, node in nnx.iter_graph(edit)}
    for module in owners:
        for name, value in list(vars(module).items()):
            if type(value) is nnx.Param and not isinstance(module, nnx.LoRA) and id(module) not in in_edits:
                setattr(module, name, Frozen(value.get_raw_value()))


def _targeted(model: Model, targets: str | Iterable[str]) -> dict[str, tuple[int, ...]]:
    names = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"targets must name projections, as ['q_proj', 'o_proj'] does, and is {targets!r}.")
    # A projection that a user has replaced still counts, so that it is refused and not passed over.
    present, usual = modules(model), projection_shapes(abstract_model(model.config, model.dtype))
    shapes = projection_shapes(model)
    shapes |= {path: shape for path, shape in usual.items() if path in present and path not in shapes}
    # The indexer only selects, so no gradient would reach an adapter there.
    shapes = {path: shape for path, shape in shapes.items() if ".indexer." not in path}
    found = set()
    for name in names:
        if not (matches := {path for path in shapes if fnmatchcase(f".model.{path}", f"*.{name}")}):
            known = dict.fromkeys(path.split(".", 2)[-1] for path in shapes)
            raise Error(f"The target {name!r} names no projection that can be trained. There are {', '.join(known)}.")
        found |= matches
    if any(_is_untrainable(model, path) for path in found):
        raise Error("In the default model kv_a_proj_with_mqa takes no adapter: one step would swamp its tiny weights.")
    return {path: shape for path, shape in shapes.items() if path in found}


def _is_untrainable(model: Model, path: str) -> bool:
    """A rewritten Llama, which alone lists its rope's frequencies, has its values shrunk by 2⁻²⁴ in the latent."""
    return model.config.rope.pair_frequencies is not None and path.endswith("kv_a_proj_with_mqa")


def _placed(update: Update, model: Model) -> Update:
    """On a mesh, a routed expert's factors lie with that expert, and all others on every device."""
    sharding = placement(model.mesh, P("expert") if update.a.ndim == 3 else REPLICATED)
    if isinstance(update.a, jax.ShapeDtypeStruct):
        return Update(update.a.update(sharding=sharding), update.b.update(sharding=sharding), update.scale)
    return Update(jax.device_put(update.a, sharding), jax.device_put(update.b, sharding), update.scale)
