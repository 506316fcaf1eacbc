"""The least work that a step of a model must do, from which its floor follows."""

import jax
import jax.numpy as jnp

from dsv2.model import Model
from dsv2.model.experts import MoE


def _sizes(model: Model) -> tuple[int, int, int]:
    """Parameters in the layers that every token uses, in one routed expert, and in the output head."""
    config = model.config
    routed = [layer.mlp.experts for layer in model.layers if isinstance(layer.mlp, MoE)]
    in_layers, in_experts = (sum(leaf.size for leaf in jax.tree.leaves(part)) for part in (model.layers, routed))
    expert = 3 * config.hidden_size * config.moe_intermediate_size
    return in_layers - in_experts, expert, config.vocab_size * config.hidden_size


def decode_work(model: Model, batch: int, context: float, experts_read: float) -> tuple[float, float]:
    """FLOPs and bytes of one step that reads that many distinct experts, summed over the layers."""
    config, (common, expert, output) = model.config, _sizes(model)
    keys = min(context, config.indexer.topk) if config.indexer else context
    row = config.kv_lora_rank + config.qk_rope_head_dim
    cached = config.num_hidden_layers * keys * row
    if config.indexer:
        cached += sum(config.indexer.layers) * context * config.indexer.head_dim
    chosen = sum(config.moe_layers) * config.router.top_k
    attention = config.num_hidden_layers * config.num_attention_heads * keys * (row + config.kv_lora_rank)
    flops = 2 * batch * (common + chosen * expert + output + attention)
    return flops, jnp.dtype(model.dtype).itemsize * (common + experts_read * expert + output + batch * cached)


def prefill_work(model: Model, length: int) -> tuple[float, float]:
    """FLOPs and bytes of one prompt, with the logits of its last position alone. An indexer's scores are left out."""
    config, (common, expert, output) = model.config, _sizes(model)
    keys = min(length, config.indexer.topk) if config.indexer else length
    pairs = keys * (length - keys / 2)
    widths = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    chosen = sum(config.moe_layers) * config.router.top_k
    attention = config.num_hidden_layers * config.num_attention_heads * pairs * widths
    flops = 2 * (length * (common + chosen * expert) + output + attention)
    return flops, jnp.dtype(model.dtype).itemsize * (common + chosen * expert + output)
