"""Saving a model with Orbax, and restoring it onto any mesh."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dsv2.checkpoint.adapters import attach_adapters, describe_adapters
from dsv2.checkpoint.folder import MANIFEST, WEIGHTS, check_whole, first_line, read_manifest, write_save
from dsv2.checkpoint.parameters import WEIGHT_DTYPES, modules, parameters
from dsv2.checkpoint.sources import Folder, some_of
from dsv2.checkpoint.transfer import default_device
from dsv2.config import Config, IndexerConfig
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import Location
from dsv2.model import Model, abstract_model
from dsv2.text import Assets
from dsv2_kernels import RouterRule

_CHUNK_BYTES = 32 * 2**20  # Small enough that a restore onto another mesh reads little beyond its own slices.


def save(model: Model, folder: Location, *, overwrite: bool = False) -> None:
    """Writes the weights, the config, the tokenizer and any `nnx.LoRA` adapters to a folder that `load` reads.

    An earlier save in that folder is replaced only with `overwrite`, and stays whole until the new one is complete.
    With several processes, all call this with the same folder on a file system that they share.
    """
    if not isinstance(model, Model):
        raise Error(f"save takes a dsv2.Model and then a folder, not a {type(model).__name__}.")
    arrays = {path: parameter.get_raw_value() for path, parameter in parameters(model).items()}
    config, adapters = model.config.to_dict(), describe_adapters(model)
    if Config.from_dict(config) != model.config:
        raise Error(f"This config cannot be saved: no {model.config.model_type} config.json describes it.")
    rebuilt = abstract_model(model.config, model.dtype, model.mesh)
    attach_adapters(rebuilt, adapters)
    _check_restorable(model, rebuilt)
    usual = {path: parameter.get_raw_value().dtype for path, parameter in parameters(rebuilt).items()}
    manifest = {
        "dtype": model.dtype.name,
        "other_dtypes": {path: array.dtype.name for path, array in arrays.items() if array.dtype != usual[path]},
        "adapters": adapters,
    }
    files = {"config.json": json.dumps(config, indent=2) + "\n"} | (model.assets.files() if model.assets else {})
    write_save(folder, manifest, files, partial(_write_weights, arrays), overwrite=overwrite)


@dataclass(frozen=True)
class Saved:
    config: Config
    assets: Assets
    dtype: str
    manifest: Fields
    weights: Path

    @classmethod
    def open(cls, folder: Path) -> "Saved":
        manifest, current = read_manifest(folder)
        config, assets = Config.from_file(current / "config.json"), Assets.read(Folder(current).find)
        return cls(config, assets, manifest.get("dtype", "bfloat16"), manifest, current.absolute() / WEIGHTS)

    def adapt(self, model: Model) -> None:
        """Gives an abstract model the saved one's adapters and, unless it is being converted, its exact dtypes."""
        try:
            attach_adapters(model, self.manifest.table("adapters").values)
            dtypes = self.manifest.table("other_dtypes")
            for path, parameter in parameters(model).items():
                if path in dtypes and model.dtype.name == self.dtype:
                    parameter.set_raw_value(parameter.get_raw_value().update(dtype=dtypes.choice(path, WEIGHT_DTYPES)))
        except Error as error:
            raise Error(f"{self.weights.parents[1] / MANIFEST}: {error}") from None

    def read(self, weights: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        import orbax.checkpoint as ocp

        check_whole(self.manifest, self.weights)
        here = jax.sharding.make_single_device_sharding(default_device())
        how = {path: ocp.ArrayRestoreArgs(sharding=w.sharding or here, dtype=w.dtype) for path, w in weights.items()}
        try:
            with _checkpointer(weights.values()) as checkpointer:
                stored = checkpointer.metadata(self.weights).item_metadata
                _check_shapes(self.weights, {path: leaf.shape for path, leaf in stored.items()}, weights)
                return checkpointer.restore(self.weights, args=ocp.args.PyTreeRestore(dict(weights), restore_args=how))
        except Error:
            raise
        except Exception as error:  # Orbax and TensorStore raise whatever the damage first trips.
            raise Error(f"Cannot restore the weights in {self.weights}: {first_line(error)}") from error


def _check_restorable(model: Model, rebuilt: Model) -> None:
    """What `load` could not give back as it is must not seem to have been saved."""
    stock = modules(rebuilt)
    for path, module in sorted(modules(model).items()):
        if type(module) is not type(stock.get(path)):
            raise Error(
                f"Cannot save the {type(module).__name__} at {path}: dsv2 restores only its own modules and nnx.LoRA "
                "around them. Fold it into the weights, or save nnx.state(model) with Orbax yourself."
            )
        for name, usual in vars(stock[path]).items():
            is_setting = isinstance(usual, int | float | RouterRule | Config | IndexerConfig | None)
            if is_setting and _effect(getattr(module, name)) != _effect(usual):
                raise Error(f"Cannot save the change to {path}.{name}: only weights and the config are kept.")
    values = {path: parameter.get_raw_value() for path, parameter in parameters(model).items()}
    for path, value in values.items():
        if not isinstance(value, jax.Array | np.ndarray) or isinstance(value, jax.core.Tracer):
            raise Error(f"Cannot save {path}: it is a {type(value).__name__}, which holds no values.")
        if isinstance(value, jax.Array) and value.is_deleted():
            raise Error(f"Cannot save {path}: its array was donated or deleted.")
        if value.dtype.name not in WEIGHT_DTYPES:
            raise Error(f"Cannot save {path}: its dtype is {value.dtype.name}, not one of {', '.join(WEIGHT_DTYPES)}.")
    _check_shapes("the model", {path: value.shape for path, value in values.items()}, parameters(rebuilt))


def _effect(setting: Any) -> Any:
    """What a layer takes from its config that its weights' shapes do not show."""
    if isinstance(setting, IndexerConfig):
        return setting.topk, setting.interleaved
    return setting.softmax_scale if isinstance(setting, Config) else setting


def _check_shapes(holder: object, found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, Any]) -> None:
    for fault, paths in (("lacks", wanted.keys() - found), ("has the unexpected", found.keys() - wanted)):
        if paths:
            raise Error(f"Going by its config, {holder} {fault} {some_of(sorted(paths))}.")
    for path, shape in found.items():
        if tuple(shape) != wanted[path].shape:
            raise Error(f"{path} in {holder} has shape {list(shape)}; the config implies {list(wanted[path].shape)}.")


def _write_weights(arrays: dict[str, Any], folder: Path) -> None:
    import orbax.checkpoint as ocp

    if jax.process_count() > 1:  # Orbax then takes an array that each process holds whole only as numpy's.
        arrays = {path: np.asarray(a) if getattr(a, "is_fully_addressable", True) else a for path, a in arrays.items()}
    how = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with _checkpointer(arrays.values()) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(arrays, save_args=how))


def _checkpointer(weights: Iterable[Any]) -> Any:
    import orbax.checkpoint as ocp  # It takes a second to import, which loading safetensors should not pay.

    # Orbax's limits on what is in flight through the host must leave room for the largest weight.
    gigabytes = max(weight.size * weight.dtype.itemsize for weight in weights) // 10**9 + 2
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,
        save_concurrent_gb=gigabytes,
        save_device_host_concurrent_gb=gigabytes,
        restore_concurrent_gb=gigabytes,
    )
    return ocp.Checkpointer(handler)
