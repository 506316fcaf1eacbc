"""A model's parameters and modules by dotted path, as in `layers.0.self_attn.o_proj.weight`."""

from collections.abc import Iterable
from typing import Any

from flax import nnx

WEIGHT_DTYPES = ("bfloat16", "float16", "float32")


def parameters(model: nnx.Module) -> dict[str, nnx.Variable]:
    return {_dotted(path): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)}


def modules(model: nnx.Module) -> dict[str, nnx.Module]:
    return {_dotted(path): node for path, node in nnx.iter_graph(model) if path and isinstance(node, nnx.Module)}


def _dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))
