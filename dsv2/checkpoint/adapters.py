"""Describes a model's adapters as plain data, and puts them back, so that nothing needs pickling."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dsv2.checkpoint.parameters import WEIGHT_DTYPES, parameters
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model import Model
from dsv2.model.layers import Linear
from dsv2.model.lora import LowRank, Update, attach, projection_shapes
from dsv2.model.module import modules
from dsv2.model.sharding import placement

_KINDS = {"LoRAParam": nnx.LoRAParam, "Param": nnx.Param}


def describe_adapters(model: Model) -> dict[str, Any]:
    """The manifest's entries. "adapters" are `nnx.LoRA`s, and "lora" are those of `add_lora` and PEFT."""
    found = modules(model)
    plain = {
        path: {
            "rank": module.lora_a.shape[1],
            "dtype": None if module.dtype is None else jnp.dtype(module.dtype).name,
            "param_dtype": jnp.dtype(module.param_dtype).name,
            "variable": "Param" if module.lora_param_type is nnx.Param else "LoRAParam",
        }
        for path, module in found.items()
        if type(module) is nnx.LoRA
    }
    scaled = {path: {"rank": m.update.rank, "scale": m.scale} for path, m in found.items() if isinstance(m, LowRank)}
    return {"adapters": plain} | ({"lora": scaled, "unfrozen": unfrozen(model)} if scaled else {})


def unfrozen(model: Model) -> list[str]:
    """The weights, other than adapters, that an optimiser would change."""
    trainable = (path for path, parameter in parameters(model).items() if isinstance(parameter, nnx.Param))
    return [path for path in trainable if not is_factor(path)]


def is_factor(path: str) -> bool:
    return path.endswith((".lora_a", ".lora_b"))


def attach_adapters(model: Model, manifest: Fields) -> None:
    """Wraps an abstract model's projections."""
    _attach_plain(model, manifest.table("adapters"))
    shapes, scaled = projection_shapes(model), manifest.table("lora")
    if unknown := [path for path in scaled.values if path not in shapes]:
        raise Error(f"The adapter at {unknown[0]} does not wrap one of the model's projections.")
    attach(model, {path: _abstract_update(shapes[path], scaled.table(path)) for path in scaled.values})
    owners, thawed = modules(model), manifest.get("unfrozen", [])
    if not isinstance(thawed, list):
        raise Error(f"unfrozen must be a list, not {thawed!r}.")
    for path, parameter in parameters(model).items():
        if path in thawed:
            owner, _, name = path.rpartition(".")
            setattr(owners[owner], name, nnx.Param(parameter.get_raw_value()))


def _abstract_update(shape: tuple[int, ...], settings: Fields) -> Update:
    (*experts, outputs, inputs), rank = shape, settings.integer("rank")
    a, b = (jax.ShapeDtypeStruct((*experts, *sizes), jnp.float32) for sizes in ((inputs, rank), (rank, outputs)))
    return Update(a, b, settings.number("scale", zero=True))


def _attach_plain(model: Model, adapters: Fields) -> None:
    found = modules(model)
    for path in adapters.values:
        base = found.get(path)
        if not isinstance(base, Linear):
            raise Error(f"The adapter at {path} does not wrap one of the model's projections.")
        parent, _, name = path.rpartition(".")
        setattr(found.get(parent, model), name, _abstract_adapter(base, adapters.table(path)))


def _abstract_adapter(base: Linear, settings: Fields) -> nnx.LoRA:
    def shape_only(key: jax.Array, shape: Any, dtype: Any = None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=placement(base.mesh))

    return nnx.LoRA(
        base.in_features,
        settings.integer("rank"),
        base.out_features,
        base_module=base,
        dtype=getattr(jnp, settings.choice("dtype", WEIGHT_DTYPES)) if "dtype" in settings else None,
        param_dtype=getattr(jnp, settings.choice("param_dtype", WEIGHT_DTYPES)),
        lora_param_type=_KINDS[settings.choice("variable", list(_KINDS))],
        a_initializer=shape_only,
        b_initializer=shape_only,
        rngs=nnx.Rngs(0),
    )
