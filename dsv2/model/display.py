"""A model in a notebook: a few lines on its size, where Flax would print every one of its thousands of arrays."""

from collections import Counter
from html import escape

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from dsv2.config import Config
from dsv2.model.cache import PAGE_SIZE, page_bytes


def model_html(model: nnx.Module, config: Config, dtype: jnp.dtype, mesh: Mesh | None) -> str:
    parts = Counter[str]()
    for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Variable)):
        in_layer = path[0] == "layers"
        name = ".".join(map(str, path[2 : 4 if {"experts", "indexer"} & {*path[3:4]} else 3])) if in_layer else path[0]
        parts[f"layers.*.{name}" if in_layer else str(name)] += getattr(weight.get_value(), "size", 0)
    facts = {
        "layers": f"{config.num_hidden_layers}, of which {sum(config.moe_layers)} have experts",
        "cache": f"{page_bytes(config, dtype, mesh) // PAGE_SIZE:,} bytes a token",
        "mesh": "none" if mesh is None else ", ".join(f"{axis}={n}" for axis, n in mesh.shape.items()),
        "parameters": f"{parts.total():,}",
        **{f"\N{EM SPACE}{name}": f"{size:,}" for name, size in parts.most_common()},
    }
    rows = "".join(
        f'<tr><td style="text-align:left">{escape(name)}</td><td>{escape(value)}</td></tr>'
        for name, value in facts.items()
    )
    return f"<table><caption>dsv2.Model: {escape(config.model_type)} in {dtype}</caption>{rows}</table>"
