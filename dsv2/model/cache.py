"""The paged cache: for each token and layer the latent and the rope key, and the indexer's key where there is one."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from dsv2.config import Config
from dsv2.model.sharding import placement
from dsv2_kernels.cache_format import CacheFormat

PAGE_SIZE = 64
_TPU_LANES = 128  # A TPU pads the last axis of an array to a multiple of this.


class LayerPages(NamedTuple):
    latents: Shaped[Array, "pages page_size stored"]  # Rows as `cache_format` packs them.
    index_keys: Float[Array, "pages page_size index_width"] | None


type Pages = tuple[LayerPages, ...]


def cache_format(config: Config, dtype: DTypeLike, cache_dtype: str | None) -> CacheFormat:
    """That of the latents and rope keys. The indexer's keys keep the model's dtype."""
    return CacheFormat(jnp.dtype(dtype).name, config.kv_lora_rank, config.qk_rope_head_dim, cache_dtype)


def _index_widths(config: Config) -> list[int]:
    if config.indexer is None:
        return [0] * config.num_hidden_layers
    return [config.indexer.head_dim * own for own in config.indexer.layers]


def _on_a_tpu(mesh: Mesh | None) -> bool:
    return (jax.default_backend() if mesh is None else mesh.devices.flat[0].platform) == "tpu"


def page_bytes(config: Config, dtype: DTypeLike, mesh: Mesh | None = None, cache_dtype: str | None = None) -> int:
    """The memory that one page takes over all layers. Every device of a mesh holds all pages: the heads share them."""
    lanes = _TPU_LANES if _on_a_tpu(mesh) else 1
    format = cache_format(config, dtype, cache_dtype)
    rows = [(format.stored_width, format.stored_dtype)] * config.num_hidden_layers
    rows += [(width, jnp.dtype(dtype)) for width in _index_widths(config)]
    return PAGE_SIZE * sum(-(-width // lanes) * lanes * stored.itemsize for width, stored in rows)


def row_major(pages: Pages, mesh: Mesh | None) -> Pages:
    """Left to itself, a TPU makes the page axis minor to spare 576 its padding, and transposes the cache every step."""
    if not _on_a_tpu(mesh):
        return pages
    return jax.tree.map(lambda array: with_layout_constraint(array, Layout((0, 1, 2))), pages)


def empty_pages(
    config: Config, count: int, dtype: DTypeLike, mesh: Mesh | None, cache_dtype: str | None = None
) -> Pages:
    def pages(width: int, dtype: DTypeLike) -> Array:
        return jnp.zeros((count, PAGE_SIZE, width), dtype, device=placement(mesh))

    format = cache_format(config, dtype, cache_dtype)
    layers = (
        LayerPages(pages(format.stored_width, format.stored_dtype), pages(width, dtype) if width else None)
        for width in _index_widths(config)
    )
    return row_major(tuple(layers), mesh)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """A fixed batch of sequences for a user's own loop, from `Model.new_cache`. Donate it to each compiled step."""

    pages: Pages
    page_table: Int[Array, "batch pages"]
    lengths: Int[Array, " batch"]  # Tokens that each sequence holds.
    capacity: int = field(metadata={"static": True})  # Tokens that each can hold.
