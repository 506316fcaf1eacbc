"""Writes a preset at full size with random bf16 weights, in shards named and laid out as its publisher's are.

    python scripts/make_random_checkpoint.py v2-lite FOLDER [--layers N] [--text-from CHECKPOINT]

Drawing 16 billion numbers would take minutes, so each tensor is made of windows, at random offsets, into a pool of
normal numbers. The scales are those of `dsv2.Model`'s own random weights, under which the routers spread their load.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np

from dsv2.checkpoint import open_checkpoint
from dsv2.checkpoint.export_config import published_config
from dsv2.checkpoint.inventory import published_shapes
from dsv2.checkpoint.parameters import parameters
from dsv2.checkpoint.shards import DTYPES, INDEX_FILE
from dsv2.config import Config
from dsv2.model import abstract_model
from dsv2.presets import PRESETS

type Shapes = dict[str, tuple[int, ...]]

POOL, WINDOW = 2**23, 2**22
SHARD_BYTES = 2 * 10**9


@cache
def pool(std: float) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(POOL, np.float32) * np.float32(std)).astype(ml_dtypes.bfloat16)


def std_of(name: str, shape: tuple[int, ...]) -> float:
    return 1.0 if "embed_tokens" in name else shape[-1] ** -0.5


def dtype_of(name: str) -> str:
    return "F32" if name.endswith("e_score_correction_bias") else "BF16"


def size_of(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[dtype_of(name)].itemsize


def split_into_shards(tensors: Shapes, shard_bytes: int) -> dict[str, Shapes]:
    shards: list[Shapes] = []
    room = 0
    for name, shape in tensors.items():
        if (size := size_of(name, shape)) > room:
            shards, room = [*shards, {}], shard_bytes
        shards[-1][name], room = shape, room - size
    return {f"model-{n:05}-of-{len(shards):06}.safetensors": shard for n, shard in enumerate(shards, 1)}


def write_shard(path: Path, tensors: Shapes, seed: int) -> None:
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in tensors.items():
        header[name] = {
            "dtype": dtype_of(name),
            "shape": shape,
            "data_offsets": [offset, offset := offset + size_of(name, shape)],
        }
    text, random = json.dumps(header).encode(), np.random.default_rng(seed)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in tensors.items():
            if len(shape) == 1:
                file.write(np.full(shape, name.endswith("weight"), DTYPES[dtype_of(name)]).tobytes())
                continue
            values = pool(std_of(name, shape))
            for left in range(math.prod(shape), 0, -WINDOW):
                file.write(values[random.integers(POOL - WINDOW) :][: min(left, WINDOW)].view(np.uint8).data)


def write_checkpoint(config: Config, folder: Path, shard_bytes: int = SHARD_BYTES) -> int:
    model = abstract_model(config, "bfloat16")
    settings = published_config(model) | {"model_type": config.model_type, "dtype": "bfloat16"}
    shapes = {path: weight.shape for path, weight in parameters(model).items()}
    tensors = published_shapes(shapes)
    shards = split_into_shards(tensors, shard_bytes)
    for name, shape in tensors.items():  # Or every writer would draw the same pools at once.
        pool(std_of(name, shape))
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(16) as writers:
        list(writers.map(write_shard, [folder / name for name in shards], shards.values(), range(len(shards))))
    total = sum(size_of(name, shape) for name, shape in tensors.items())
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    (folder / INDEX_FILE).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=1)
    )
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--text-from", help="a checkpoint whose tokenizer and chat template to copy")
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    config = PRESETS[arguments.preset]
    texts = open_checkpoint(arguments.text_from).assets.files() if arguments.text_from else {}
    total = write_checkpoint(config.with_layers(arguments.layers or config.num_hidden_layers), arguments.folder)
    for name, text in texts.items():
        (arguments.folder / name).write_text(text, encoding="utf-8")
    print(f"Wrote {total / 1e9:.1f} GB to {arguments.folder}")


if __name__ == "__main__":
    main()
