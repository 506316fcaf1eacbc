"""The indexer of the sparse models, which picks the keys that each query attends to."""

from dataclasses import dataclass
from typing import Any

from dsv2.config.fields import Fields

_KINDS = {"full": True, "shared": False}


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_dim: int
    topk: int
    interleaved: bool
    """Whether the indexer's rope pairs are neighbours, as in GLM-5, or half a width apart, as in V3.2."""
    layers: tuple[bool, ...]
    """True where a layer has its own indexer. The others reuse the nearest earlier choice."""


def read_indexer(config: Fields, layers: int) -> IndexerConfig | None:
    model_type = config.get("model_type")
    if model_type not in ("deepseek_v32", "glm_moe_dsa"):
        return None
    return IndexerConfig(
        heads=config.integer("index_n_heads"),
        head_dim=config.integer("index_head_dim"),
        topk=config.integer("index_topk"),
        interleaved=config.flag("indexer_rope_interleave", model_type == "glm_moe_dsa"),
        layers=_read_layers(config, layers),
    )


def _read_layers(config: Fields, layers: int) -> tuple[bool, ...]:
    if "indexer_types" in config:
        return config.per_layer("indexer_types", layers, _KINDS)
    if "index_topk_pattern" in config:
        return config.per_layer("index_topk_pattern", layers, {"F": True, "S": False, **_KINDS})
    period = config.integer("index_topk_freq", 1, least=0) or 1
    offset = config.integer("index_skip_topk_offset", 2, least=0)
    return tuple(max(layer + 1 - offset, 0) % period == 0 for layer in range(layers))


def write_indexer(indexer: IndexerConfig) -> dict[str, Any]:
    return {
        "index_n_heads": indexer.heads,
        "index_head_dim": indexer.head_dim,
        "index_topk": indexer.topk,
        "indexer_rope_interleave": indexer.interleaved,
        "indexer_types": ["full" if own else "shared" for own in indexer.layers],
    }
