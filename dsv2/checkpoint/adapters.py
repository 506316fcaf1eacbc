"""Describes a model's `nnx.LoRA` adapters as plain data, and puts them back, so that nothing needs pickling."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dsv2.checkpoint.parameters import WEIGHT_DTYPES, modules
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model import Model
from dsv2.model.layers import Linear
from dsv2.model.sharding import placement

_KINDS = {"LoRAParam": nnx.LoRAParam, "Param": nnx.Param}


def describe_adapters(model: Model) -> dict[str, dict[str, Any]]:
    return {
        path: {
            "rank": module.lora_a.shape[1],
            "dtype": None if module.dtype is None else jnp.dtype(module.dtype).name,
            "param_dtype": jnp.dtype(module.param_dtype).name,
            "variable": "Param" if module.lora_param_type is nnx.Param else "LoRAParam",
        }
        for path, module in modules(model).items()
        if type(module) is nnx.LoRA
    }


def attach_adapters(model: Model, adapters: Mapping[str, Any]) -> None:
    """Wraps an abstract model's projections."""
    found = modules(model)
    for path in adapters:
        base = found.get(path)
        if not isinstance(base, Linear):
            raise Error(f"The adapter at {path} does not wrap one of the model's projections.")
        parent, _, name = path.rpartition(".")
        setattr(found.get(parent, model), name, _abstract_adapter(base, Fields(adapters).table(path)))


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
