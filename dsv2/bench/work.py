"""The least work that a step of a model must do, from which its floor follows."""

from typing import Any

import jax

from dsv2.config import Config
from dsv2.memory import bytes_per_device
from dsv2.model import Model
from dsv2.model.cache import cache_format
from dsv2.model.experts import MoE
from dsv2.model.layers import whole_weights


def _count(weights: Any) -> tuple[int, int]:
    """Parameters and bytes."""
    whole = whole_weights(weights)
    return sum(weight.size for weight in whole), bytes_per_device(jax.tree.leaves(weights))


def _weights_read(model: Model, experts_read: float) -> tuple[float, float, float]:
    """The parameters that one token meets in the layers, those of the head, and the bytes that a step reads."""
    config = model.config
    routed = _count([layer.mlp.experts for layer in model.layers if isinstance(layer.mlp, MoE)])
    in_layers, output = _count(model.layers), _count(model.embed_tokens if model.lm_head is None else model.lm_head)
    experts = max(sum(config.moe_layers) * config.n_routed_experts, 1)
    parameters = in_layers[0] - routed[0] * (1 - experts_chosen(config) / experts)
    return parameters, output[0], in_layers[1] - routed[1] * (1 - experts_read / experts) + output[1]


def experts_chosen(config: Config) -> int:
    """By one token, summed over the layers."""
    return sum(config.moe_layers) * config.router.top_k


def decode_work(
    model: Model, batch: int, context: float, experts_read: float, cache_dtype: str | None = None
) -> tuple[float, float]:
    """FLOPs and bytes of one step that reads that many distinct experts, summed over the layers."""
    config, (parameters, output, weight_bytes) = model.config, _weights_read(model, experts_read)
    keys = min(context, config.indexer.topk) if config.indexer else context
    row = config.kv_lora_rank + config.qk_rope_head_dim
    cached = config.num_hidden_layers * keys * cache_format(config, model.dtype, cache_dtype).row_bytes
    if config.indexer:
        cached += sum(config.indexer.layers) * context * config.indexer.head_dim * model.dtype.itemsize
    attention = config.num_hidden_layers * config.num_attention_heads * keys * (row + config.kv_lora_rank)
    flops = 2 * batch * (parameters + output + attention)
    return flops, weight_bytes + batch * cached


def prefill_work(model: Model, length: int) -> tuple[float, float]:
    """FLOPs and bytes of one prompt, with the logits of its last position alone. An indexer's scores are left out."""
    config, (parameters, output, weight_bytes) = model.config, _weights_read(model, experts_chosen(model.config))
    keys = min(length, config.indexer.topk) if config.indexer else length
    pairs = keys * (length - keys / 2)
    widths = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    attention = config.num_hidden_layers * config.num_attention_heads * pairs * widths
    flops = 2 * (length * parameters + output + attention)
    return flops, weight_bytes
