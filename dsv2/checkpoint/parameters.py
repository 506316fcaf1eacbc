"""A model's parameters by dotted path, as in `layers.0.self_attn.o_proj.weight`."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from dsv2.model.layers import QuantisedWeight
from dsv2.model.lora import unwrapped
from dsv2.model.module import dotted, modules
from dsv2_kernels.quantised import Quantised

WEIGHT_DTYPES = ("bfloat16", "float16", "float32")


def parameters(model: nnx.Module) -> dict[str, nnx.Variable]:
    return {dotted(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}


def weights_of(model: nnx.Module) -> dict[str, Any]:
    return {path: parameter.get_raw_value() for path, parameter in parameters(model).items()}


def set_weights(model: nnx.Module, weights: Mapping[str, Any]) -> None:
    """Fills in a plain abstract model."""
    owners = modules(model)
    for path, parameter in parameters(model).items():
        if isinstance(weights[path], Quantised):
            owner, _, name = path.rpartition(".")
            setattr(owners[owner], name, QuantisedWeight(weights[path]))
        else:
            parameter.set_raw_value(weights[path])


def is_router(path: str) -> bool:
    return unwrapped(path).endswith(".mlp.gate.weight")
