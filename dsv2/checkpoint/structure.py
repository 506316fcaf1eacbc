"""Whether a model is still no more than its config, its weights and its adapters, which is all that a file holds."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dsv2.checkpoint.adapters import attach_adapters, describe_adapters
from dsv2.checkpoint.formats import arrays_of, quantised_shape
from dsv2.checkpoint.parameters import WEIGHT_DTYPES, weights_of
from dsv2.checkpoint.sources import some_of
from dsv2.config import Config, IndexerConfig
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model import Model, abstract_model
from dsv2.model.module import modules
from dsv2_kernels import RouterRule
from dsv2_kernels.quantised import Quantised


def rebuild(model: Model) -> Model:
    """The abstract model that `load` would make from a save of this one."""
    rebuilt = abstract_model(model.config, model.dtype, model.mesh)
    attach_adapters(rebuilt, Fields(describe_adapters(model)))
    return rebuilt


def check_savable(model: Model) -> None:
    """What `load` could not give back as it is must not seem to have been saved."""
    if not isinstance(model, Model):
        raise Error(f"save takes a dsv2.Model and then a folder, not a {type(model).__name__}.")
    if Config.from_dict(model.config.to_dict()) != model.config:
        raise Error(f"This config cannot be saved: no {model.config.model_type} config.json describes it.")
    rebuilt = rebuild(model)
    stock = modules(rebuilt)
    for path, module in sorted(modules(model).items()):
        if type(module) is not type(stock.get(path)):
            raise Error(
                f"Cannot save the {type(module).__name__} at {path}: dsv2 restores only its own modules and LoRA "
                "around them. Fold it into the weights, or save nnx.state(model) with Orbax yourself."
            )
        for name, usual in vars(stock[path]).items():
            is_setting = isinstance(usual, int | float | RouterRule | Config | IndexerConfig | None)
            if is_setting and _effect(getattr(module, name)) != _effect(usual):
                raise Error(f"Cannot save the change to {path}.{name}: only weights and the config are kept.")
    weights, wanted = weights_of(model), weights_of(rebuilt)
    for path, weight in weights.items():
        if isinstance(weight, Quantised) and path in wanted:
            wanted[path] = quantised_shape(wanted[path].update(sharding=None), weight.actual_format)
    arrays = arrays_of(weights)
    for path, value in arrays.items():
        if not isinstance(value, jax.Array | np.ndarray) or isinstance(value, jax.core.Tracer):
            raise Error(f"Cannot save {path}: it is a {type(value).__name__}, which holds no values.")
        if isinstance(value, jax.Array) and value.is_deleted():
            raise Error(f"Cannot save {path}: its array was donated or deleted.")
        if path in weights and value.dtype.name not in WEIGHT_DTYPES:
            raise Error(f"Cannot save {path}: its dtype is {value.dtype.name}, not one of {', '.join(WEIGHT_DTYPES)}.")
    check_shapes("the model", {path: value.shape for path, value in arrays.items()}, arrays_of(wanted))


def _effect(setting: Any) -> Any:
    """What a layer takes from its config that its weights' shapes do not show."""
    if isinstance(setting, IndexerConfig):
        return setting.topk, setting.interleaved
    return setting.softmax_scale if isinstance(setting, Config) else setting


def check_shapes(holder: object, found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, Any]) -> None:
    for fault, paths in (("lacks", wanted.keys() - found), ("has the unexpected", found.keys() - wanted)):
        if paths:
            raise Error(f"Going by its config, {holder} {fault} {some_of(sorted(paths))}.")
    for path, shape in found.items():
        if tuple(shape) != wanted[path].shape:
            raise Error(f"{path} in {holder} has shape {list(shape)}; the config implies {list(wanted[path].shape)}.")
