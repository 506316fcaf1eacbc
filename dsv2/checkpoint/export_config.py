"""A `config.json` from which transformers builds the same model, or the reason why there is none."""

import math
from collections.abc import Iterator
from typing import Any

from dsv2.config import Config, RopeConfig
from dsv2.errors import Error
from dsv2.model import Model
from dsv2.text import Assets

_CLASSES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "youtu": "YoutuForCausalLM",
}


def published_config(model: Model) -> dict[str, Any]:
    config = model.config
    # transformers does not know Kimi-K2 by name. It is V3 with other sizes.
    model_type = "deepseek_v3" if config.model_type == "kimi_k2" else config.model_type
    if (departure := next(_departures(config, model_type), None)) is not None:
        raise Error(f"transformers would compute another model: its {model_type} {departure}. Save with Orbax instead.")
    values, generation = config.to_dict(), (model.assets or Assets()).settings("generation_config")
    rope = values.pop("rope_parameters")
    return values | {
        "architectures": [_CLASSES[model_type]],
        "model_type": model_type,
        "hidden_act": "silu",
        "num_key_value_heads": config.num_attention_heads,
        "bos_token_id": generation.get("bos_token_id"),
        "eos_token_id": generation.get("eos_token_id"),
        # The publishers' spellings, which readers of every age understand.
        "torch_dtype": model.dtype.name,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": _rope_scaling(config, rope),
    }


def _rope_scaling(config: Config, rope: dict[str, Any]) -> dict[str, Any] | None:
    if config.rope.yarn:
        return {"type": rope.pop("rope_type"), **rope}
    if config.rope.pair_frequencies is None:
        return None
    # transformers has no list of frequencies, but its longrope divides each of the usual ones by a factor.
    width = config.qk_rope_head_dim
    factors = (RopeConfig(config.rope.theta).frequencies(width) / config.rope.frequencies(width)).tolist()
    return {
        "type": "longrope",
        "short_factor": factors,
        "long_factor": factors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": config.max_position_embeddings,
    }


def _departures(config: Config, model_type: str) -> Iterator[str]:
    """What dsv2 reads from a config, and transformers' class for this type would ignore. No publisher sets these."""
    if any(config.moe_layers):
        if model_type == "youtu":
            yield "has no experts"
        if config.router.scoring != (scoring := "softmax" if model_type == "deepseek_v2" else "sigmoid"):
            yield f"always has a {scoring} router"
        if model_type == "deepseek_v2" and config.router.renormalise:
            yield "ignores norm_topk_prob"
        if model_type in ("deepseek_v2", "deepseek_v3") and list(config.moe_layers) != sorted(config.moe_layers):
            yield "has no dense layer after the first with experts"
    if config.indexer:
        if config.indexer.interleaved != (model_type == "glm_moe_dsa"):
            yield "ignores indexer_rope_interleave"
        if model_type == "deepseek_v32" and not all(config.indexer.layers):
            yield "has an indexer in every layer"
    yarn = config.rope.yarn
    if yarn and not (yarn.mscale and yarn.mscale_all_dim) and not math.isclose(config.rope.amplitude, yarn.gain(1)):
        yield "scales YaRN otherwise when mscale or mscale_all_dim is 0"
    if min(config.rope.pair_frequencies or [1]) <= 0:
        yield "has only positive rope frequencies"
