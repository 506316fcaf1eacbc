"""Writing a model in the published layout, with plain weights and its adapters merged into them."""

import json
import warnings
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp

from dsv2.checkpoint.adapters import is_factor
from dsv2.checkpoint.export_config import published_config
from dsv2.checkpoint.export_folder import Tensors, to_host, write_export
from dsv2.checkpoint.inventory import published_names
from dsv2.checkpoint.parameters import weights_of
from dsv2.checkpoint.shards import INDEX_FILE, SINGLE_FILE
from dsv2.files import Location
from dsv2.model import Model
from dsv2.model.lora import Update, unwrapped, updates_of
from dsv2.text import Assets
from dsv2_kernels.quantised import Quantised, Weight, unpacked

SHARD_BYTES = 4 * 10**9  # The host holds one shard at a time.


def export_model(model: Model, folder: Location, *, overwrite: bool) -> None:
    assets, updates = model.assets or Assets(), updates_of(model)
    texts = assets.files() | {"config.json": json.dumps(published_config(model), indent=2) + "\n"}
    shards = _shards({unwrapped(path): w for path, w in weights_of(model).items() if not is_factor(path)})
    if len(shards) > 1:
        texts[INDEX_FILE] = json.dumps(_index(shards), indent=2) + "\n"
    makers = {file: partial(_tensors, weights, updates) for file, weights in shards.items()}
    write_export(folder, "safetensors", makers, texts, overwrite=overwrite)
    if assets.tiktoken is not None:
        warnings.warn(
            f"transformers reads tiktoken.model only with its publisher's Python file. Copy that to {folder}.",
            stacklevel=3,
        )


def _shards(weights: Mapping[str, Weight]) -> dict[str, dict[str, Weight]]:
    """The weights of each file. A stack of experts is not cut, so it may make its shard larger."""
    shards: list[dict[str, Weight]] = [{}]
    filled = 0
    for path, weight in weights.items():
        if filled and filled + _bytes(weight) > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][path] = weight
        filled += _bytes(weight)
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _index(shards: Mapping[str, Mapping[str, Weight]]) -> dict[str, object]:
    placed = [(file, path, weight) for file, weights in shards.items() for path, weight in weights.items()]
    return {
        "metadata": {"total_size": sum(_bytes(weight) for _, _, weight in placed)},
        "weight_map": {name: file for file, path, weight in placed for name in published_names(path, weight.shape)},
    }


def _bytes(weight: Weight) -> int:
    return weight.size * weight.dtype.itemsize


def _tensors(weights: Mapping[str, Weight], updates: Mapping[str, Update]) -> Tensors:
    tensors: Tensors = {}
    for path, weight in weights.items():
        update = updates.get(path.removesuffix(".weight"))
        values = to_host(_merged(weight, update) if update or isinstance(weight, Quantised) else weight)
        tensors |= zip(published_names(path, weight.shape), values if values.ndim == 3 else [values], strict=True)
    return tensors


@jax.jit
def _merged(weight: Weight, update: Update | None) -> jax.Array:
    """Summed in float32 and rounded once."""
    wide = unpacked(weight.astype(jnp.float32))
    return (wide if update is None else wide + update.matrix(jnp.float32)).astype(weight.dtype)
