"""The default model: a grouped-query Llama, rewritten as the DeepSeek-V2 model that computes the same function.

- Attention has no nope part. The key heads, side by side, are the shared rope key. A query is zero outside its own
  group's stretch of that key, and is scaled by √groups because the softmax now divides by the wider head.
- The latent is the value heads times 2⁻²⁴. That is far below the RMS norm's eps, so the norm only divides by √eps,
  and its weight undoes both factors. `kv_b_proj` hands each head its group's values.
- Every MLP after the first is cut into a shared expert and three routed ones. A router of zeros gives each a third,
  and the routed scale of three restores it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from dsv2.checkpoint.shards import Reader, Region
from dsv2.config import Config
from dsv2.config.fields import Fields
from dsv2.config.rope import read_rope
from dsv2.errors import Error
from dsv2_kernels.mla_absorb.reference import LATENT_EPS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROUTED = 3
_SHRINK = 2.0**-24


def is_llama(published: Fields) -> bool:
    return published.values.get("model_type") == "llama" and "kv_lora_rank" not in published


def is_rewritten(config: Config) -> bool:
    return config.rope.pair_frequencies is not None


def rewrite_config(llama: Fields) -> dict[str, object]:
    heads, mlp = llama.integer("num_attention_heads"), llama.integer("intermediate_size")
    groups = llama.integer("num_key_value_heads", heads, most=heads)
    width = llama.integer("head_dim", llama.integer("hidden_size") // heads, most=1024)
    rope = read_rope(Fields({**llama.values, "rope_interleave": None}))
    if rope.yarn or heads % groups or width % 2 or mlp % (_ROUTED + 1):
        raise Error(
            "A llama can be rewritten only with plain rope, equal groups of heads, and MLPs that split in four."
        )
    frequencies = np.tile(rope.frequencies(width), groups).tolist()
    kept = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    also = (
        "rms_norm_eps",
        "max_position_embeddings",
        "tie_word_embeddings",
        "hidden_act",
        "attention_bias",
        "mlp_bias",
    )
    return {key: llama.values.get(key) for key in kept + also} | {
        "model_type": "deepseek_v2",
        "kv_lora_rank": groups * width,
        "qk_nope_head_dim": 0,
        "qk_rope_head_dim": groups * width,
        "v_head_dim": width,
        "rope_parameters": {"rope_type": "per_pair", "rope_theta": rope.theta, "frequencies": frequencies},
        "first_k_dense_replace": 1,
        "moe_intermediate_size": mlp // (_ROUTED + 1),
        "n_shared_experts": 1,
        "n_routed_experts": _ROUTED,
        "num_experts_per_tok": _ROUTED,
        "routed_scaling_factor": _ROUTED,
    }


def llama_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The original's tensors, given the rewritten config."""
    hidden, mlp, keys = config.hidden_size, config.intermediate_size, config.kv_lora_rank
    queries = config.num_attention_heads * config.v_head_dim
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {"model.embed_tokens": (config.vocab_size, hidden), "model.norm": (hidden,)}
    shapes |= {} if config.tie_word_embeddings else {"lm_head": (config.vocab_size, hidden)}
    shapes |= {f"model.layers.{n}.{name}": s for n in range(config.num_hidden_layers) for name, s in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def rewrite_tensors(config: Config, llama: Mapping[str, Reader]) -> dict[str, Reader]:
    """The tensors that a DeepSeek-V2 checkpoint of this model would have, each computed when it is read."""
    tensors, shapes = dict(llama), llama_shapes(config)
    for number, has_experts in enumerate(config.moe_layers):
        layer = _Layer(config, llama, shapes, f"model.layers.{number}")
        recipes: dict[str, Callable[[], np.ndarray]] = {
            "self_attn.q_proj": layer.queries,
            "self_attn.kv_a_proj_with_mqa": layer.latent_and_key,
            "self_attn.kv_a_layernorm": partial(np.full, config.kv_lora_rank, math.sqrt(LATENT_EPS) / _SHRINK),
            "self_attn.kv_b_proj": layer.value_selection,
        }
        if has_experts:
            recipes["mlp.gate"] = partial(np.zeros, (_ROUTED, config.hidden_size))
            for part, expert in enumerate(["shared_experts", *(f"experts.{e}" for e in range(_ROUTED))]):
                for projection, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
                    whole = llama[f"{layer.prefix}.mlp.{projection}.weight"]
                    reader = partial(_read_shifted, whole, axis, part * config.moe_intermediate_size)
                    tensors[f"{layer.prefix}.mlp.{expert}.{projection}.weight"] = reader
        tensors |= {f"{layer.prefix}.{name}.weight": partial(_read_computed, make) for name, make in recipes.items()}
    return tensors


@dataclass(frozen=True)
class _Layer:
    config: Config
    llama: Mapping[str, Reader]
    shapes: Mapping[str, tuple[int, ...]]
    prefix: str

    def queries(self) -> np.ndarray:
        return rewrite_queries(self.config, self._projection("q_proj"))

    def latent_and_key(self) -> np.ndarray:
        return rewrite_keys_and_values(self.config, self._projection("k_proj"), self._projection("v_proj"))

    def value_selection(self) -> np.ndarray:
        return np.kron(_membership(self.config), np.eye(self.config.v_head_dim, dtype=np.float32))

    def _projection(self, name: str) -> np.ndarray:
        name = f"{self.prefix}.self_attn.{name}.weight"
        weight = np.empty(self.shapes[name], np.float32)
        self.llama[name](tuple(slice(0, size) for size in weight.shape), weight)
        return weight


def rewrite_queries(config: Config, weight: np.ndarray) -> np.ndarray:
    """The rows of `q_proj` from the Llama's. They may have any number of columns, as an adapter's factor has."""
    member = _membership(config)
    heads = _interleaved(config, weight) * np.float32(math.sqrt(member.shape[1]))
    return (member[:, :, None, None] * heads[:, None]).reshape(-1, weight.shape[1])


def rewrite_keys_and_values(config: Config, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows of `kv_a_proj_with_mqa` from those of the Llama's `k_proj` and `v_proj`."""
    return np.concatenate([values * _SHRINK, _interleaved(config, keys).reshape(keys.shape)])


def _membership(config: Config) -> np.ndarray:
    """[heads, groups]: 1 where the head belongs to the group."""
    groups = config.kv_lora_rank // config.v_head_dim
    return np.eye(groups, dtype=np.float32).repeat(config.num_attention_heads // groups, axis=0)


def _interleaved(config: Config, weight: np.ndarray) -> np.ndarray:
    """[heads, width, columns], with rope's pairs made neighbours. Llama keeps them half a head apart."""
    width, columns = config.v_head_dim, weight.shape[1]
    return weight.reshape(-1, 2, width // 2, columns).swapaxes(1, 2).reshape(-1, width, columns)


def _read_computed(make: Callable[[], np.ndarray], region: Region, out: np.ndarray) -> None:
    out[...] = make()[region]


def _read_shifted(read: Reader, axis: int, shift: int, region: Region, out: np.ndarray) -> None:
    read(tuple(slice(s.start + shift, s.stop + shift) if a == axis else s for a, s in enumerate(region)), out)
