"""Accounts for every tensor of a published checkpoint: each is used, or is known not to be needed, or is an error."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from dsv2.checkpoint.fp8 import FP8, SCALE_SUFFIX, ScaledTensor
from dsv2.checkpoint.shards import DTYPES, INDEX_FILE, SINGLE_FILE, Region, StoredTensor, read_header, read_index
from dsv2.checkpoint.sources import Source, some_of
from dsv2.config import Config
from dsv2.errors import Error

type Shapes = Mapping[str, tuple[int, ...]]
type Reader = Callable[[Region, np.ndarray], None]
"""Writes a region of one tensor into an array."""


def published_names(path: str, shape: tuple[int, ...]) -> list[str]:
    """The tensors that one of our parameters is made of: one for each expert if it is a stack, else just one."""
    name = path if path.startswith("lm_head.") else f"model.{path}"
    if len(shape) < 3:
        return [name]
    experts, projection = name.rsplit(".", 1)
    return [f"{experts}.{expert}.{projection}.weight" for expert in range(shape[0])]


def published_shapes(parameters: Shapes) -> dict[str, tuple[int, ...]]:
    return {name: shape[-2:] for path, shape in parameters.items() for name in published_names(path, shape)}


def parameter_readers(parameters: Shapes, tensors: Mapping[str, Reader]) -> dict[str, Reader]:
    readers = {}
    for path, shape in parameters.items():
        parts = [tensors[name] for name in published_names(path, shape)]
        readers[path] = partial(_read_stack, parts) if len(shape) == 3 else parts[0]
    return readers


def _read_stack(experts: Sequence[Reader], region: Region, out: np.ndarray) -> None:
    for read, place in zip(experts[region[0]], out, strict=True):
        read(region[1:], place)


def open_tensors(source: Source, config: Config, wanted: Shapes, block: tuple[int, int] | None) -> dict[str, Reader]:
    """Checks the names before any shard is downloaded, and every shard's header before any weight is read."""
    index = read_index(source)
    if index is None:
        stored = read_header(source.fetch([SINGLE_FILE])[SINGLE_FILE])
        check_names(source.name, config, wanted, stored)
        return check_tensors(wanted, stored, block)
    used = {name: index[name] for name in check_names(source.name, config, wanted, index)}
    headers = {shard: read_header(path) for shard, path in source.fetch(sorted(set(used.values()))).items()}
    for name, shard in used.items():
        if name not in headers[shard]:
            raise Error(f"{source.name}: {INDEX_FILE} puts {name} in {shard}, which has no such tensor.")
    check_names(source.name, config, wanted, {name for header in headers.values() for name in header})
    return check_tensors(wanted, {name: headers[shard][name] for name, shard in used.items()}, block)


def check_names(source: str, config: Config, wanted: Shapes, names: Collection[str]) -> list[str]:
    """The names that will be read."""
    used = [name for name in names if name.removesuffix(SCALE_SUFFIX) in wanted]
    missing = [name for name in wanted if name not in names]
    unexpected = [name for name in sorted(set(names) - set(used)) if not _is_spare(name, config)]
    faults = [
        f"{kind}: {some_of(found)}." for kind, found in (("Missing", missing), ("Unexpected", unexpected)) if found
    ]
    if faults:
        raise Error(f"The tensors of {source} do not match its config.json. {' '.join(faults)}")
    return used


def _is_spare(name: str, config: Config) -> bool:
    layer = re.match(r"model\.layers\.([0-9]{1,9})\.", name)
    predicts_further_tokens = layer is not None and int(layer[1]) >= config.num_hidden_layers
    tied_copy = name == "lm_head.weight" and config.tie_word_embeddings
    return predicts_further_tokens or tied_copy or name.endswith("rotary_emb.inv_freq")


def check_tensors(
    wanted: Shapes, stored: Mapping[str, StoredTensor], block: tuple[int, int] | None
) -> dict[str, Reader]:
    readers: dict[str, Reader] = {}
    for name, shape in wanted.items():
        tensor, scale = stored[name], stored.get(name + SCALE_SUFFIX)
        for part in filter(None, (tensor, scale)):
            if part.dtype not in DTYPES:
                raise Error(f"{part.name} in {part.file} has the dtype {part.dtype}. Supported: {', '.join(DTYPES)}.")
        if tensor.shape != shape:
            raise Error(f"{name} in {tensor.file} has shape {list(tensor.shape)}; config.json implies {list(shape)}.")
        if tensor.dtype != FP8:
            if scale is not None:
                raise Error(f"{scale.name} in {scale.file} is unexpected: its weight is {tensor.dtype}, not fp8.")
            readers[name] = tensor.read
        elif scale is None:
            raise Error(f"{name} in {tensor.file} is fp8, and its scale {name + SCALE_SUFFIX} is missing.")
        elif block is None:
            raise Error(f"{name} in {tensor.file} is fp8, but config.json has no quantization_config.")
        else:
            readers[name] = ScaledTensor(tensor, scale, block).read
    return readers
