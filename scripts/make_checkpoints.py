"""Writes the tiny checkpoints in tests/data/checkpoints, and what transformers computes from each.

Needs torch and transformers 5.17, and nothing from dsv2. Names given as arguments choose the folders to write.
Each folder's expected.npz holds, from float32 arithmetic:

    tokens [2, 70], logits [2, 70, vocab]    one pass over two full rows
    prompt_lengths [2], greedy [2, 16]       greedy tokens after tokens[b, :prompt_lengths[b]], with no stop token

Two folders also have gradients.npz: `loss`, the mean cross-entropy of logits[:, :-1] against tokens[:, 1:], and its
gradient for each parameter. Names lack "model.", and routed experts are stacked as [experts, out, in].
"""

import itertools
import json
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

ROOT = Path(__file__).parents[1] / "tests" / "data" / "checkpoints"
LENGTH, PROMPT_LENGTHS, NEW_TOKENS = 70, (60, 5), 16
LEAST_MARGIN = 1e-4
FP8_BLOCK = (16, 32)

# No width is a power of two, yet heads, experts, MLP widths and the vocabulary divide among four devices.
BASE = {
    "vocab_size": 100,
    "hidden_size": 40,
    "intermediate_size": 52,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 28,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 12,
    "v_head_dim": 10,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
V2 = BASE | {"model_type": "deepseek_v2", "n_shared_experts": 2}
V3 = BASE | {
    "model_type": "deepseek_v3",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
GLM = BASE | {"routed_scaling_factor": 1.8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
INDEXER = {"index_n_heads": 8, "index_head_dim": 20, "index_topk": 12}
VARIANTS: dict[str, dict[str, Any]] = {
    "v2-lite": V2
    | {
        "vocab_size": 300,
        "q_lora_rank": None,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "v2": V2
    | {
        "topk_method": "group_limited_greedy",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 4.0,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6},
    },
    "v3": V3,
    "v3-fp8": V3,
    "glm-4.7-flash": GLM | {"model_type": "glm4_moe_lite", "tie_word_embeddings": True},
    "v3.2": V3 | INDEXER | {"model_type": "deepseek_v32"},
    "glm-5": GLM | INDEXER | {"model_type": "glm_moe_dsa", "indexer_rope_interleave": True},
    "glm-5.2": GLM
    | INDEXER
    | {
        "model_type": "glm_moe_dsa",
        "indexer_rope_interleave": True,
        "num_hidden_layers": 4,
        "first_k_dense_replace": 3,
        "indexer_types": ["full", "shared", "full", "shared"],
    },
    "youtu": {key: value for key, value in BASE.items() if not re.search("expert|moe|dense", key)}
    | {"model_type": "youtu", "rope_parameters": {"rope_type": "default", "rope_theta": 1.6e6}},
}
WITH_GRADIENTS = ("v2", "v3.2")

CORPUS = "The cache holds the latent and the rope key. The router picks the experts, and the indexer picks the keys."
SPECIAL_TOKENS = ["<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class Margins(torch.overrides.TorchFunctionMode):
    """Records the closest call of any top-k or argmax, since rounding could decide a near tie either way."""

    least = float("inf")

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ in ("topk", "argmax"):
            k = result[0].shape[-1] if function.__name__ == "topk" else 1
            ranked = args[0].sort(descending=True).values
            if k < ranked.shape[-1]:
                ranked = ranked[ranked[..., k] > -1e30]
                gaps = (ranked[:, k - 1] - ranked[:, k]) / ranked[:, :k].abs().amax(-1).clamp(min=1e-30)
                self.least = min([self.least, *gaps.tolist()])
        return result


def randomise(model: PreTrainedModel, seed: int) -> None:
    """Values that bf16 holds exactly, large enough that attention and routing are far from uniform."""
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn_like(tensor)
        if tensor.ndim > 1:
            values = noise * tensor.shape[-1] ** -0.5
        else:
            values = 0.2 * noise if name.endswith("bias") else 1 + 0.3 * noise
        tensor.copy_(values.bfloat16())


def compute(model: PreTrainedModel) -> tuple[dict[str, np.ndarray], float]:
    tokens = torch.randint(len(SPECIAL_TOKENS), model.config.vocab_size, (2, LENGTH))
    with torch.no_grad(), Margins() as margins:
        logits = model(tokens, use_cache=False).logits
        greedy = []
        for row, length in zip(tokens, PROMPT_LENGTHS, strict=True):
            text = row[None, :length]
            while text.shape[1] < length + NEW_TOKENS and margins.least > LEAST_MARGIN:
                text = torch.cat([text, model(text, use_cache=False).logits[:, -1:].argmax(-1)], 1)
            greedy.append(text[0, length:].tolist())
    if margins.least <= LEAST_MARGIN:
        return {}, margins.least
    integers = {"tokens": tokens.tolist(), "prompt_lengths": PROMPT_LENGTHS, "greedy": greedy}
    return {name: np.int32(value) for name, value in integers.items()} | {"logits": logits.numpy()}, margins.least


def gradients(model: PreTrainedModel, tokens: torch.Tensor) -> dict[str, np.ndarray]:
    logits = model(tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    return {name: value.numpy() for name, value in ({"loss": loss.detach()} | stacked_gradients(model)).items()}


def stacked_gradients(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    found = {}
    for name, parameter in model.named_parameters():
        name = name.removeprefix("model.")
        # The indexer only chooses, so no gradient reaches it.
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if name.endswith("gate_up_proj"):
            found[name.replace("gate_up", "gate")], found[name.replace("gate_up", "up")] = gradient.chunk(2, 1)
        else:
            found[name] = gradient
    return found


def write(model: PreTrainedModel, folder: Path, *, fp8: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: t if name.endswith("correction_bias") else t.bfloat16() for name, t in tensors.items()}
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    if fp8:
        config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK}
        write_fp8(tensors, folder, config["num_hidden_layers"])
    else:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", config)


def write_fp8(tensors: dict[str, torch.Tensor], folder: Path, layers: int) -> None:
    """Two shards as DeepSeek publishes them, and in model.safetensors the float32 values that they stand for."""
    stored, plain = {}, {}
    for name, tensor in tensors.items():
        stored[name], plain[name] = tensor, tensor.float()
        if "proj" in name:
            bands = [band.split(FP8_BLOCK[1], 1) for band in tensor.float().split(FP8_BLOCK[0])]
            scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in bands])
            spread = torch.kron(scales, torch.ones(FP8_BLOCK))[: tensor.shape[0], : tensor.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            plain[name] = stored[name].float() * spread
    stored[f"model.layers.{layers}.enorm.weight"] = tensors["model.norm.weight"].clone()
    # Cutting right after a weight leaves its scale in the next shard.
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    shards = {name: first if name <= "model.layers.1.mlp.experts.3.up_proj.weight" else second for name in stored}
    for shard in (first, second):
        save_file({name: t for name, t in stored.items() if shards[name] == shard}, folder / shard, {"format": "pt"})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    save_file(plain, folder / "model.safetensors", {"format": "pt"})


def write_text_files(folder: Path, vocab_size: int) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"add_bos_token": True, "bos_token": "<|bos|>", "eos_token": "<|eos|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)
    sampling = {"bos_token_id": 0, "eos_token_id": 1, "do_sample": True, "temperature": 0.3, "top_p": 0.95}
    write_json(folder / "generation_config.json", sampling)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n")


def make(name: str, settings: dict[str, Any], first_seed: int) -> None:
    folder, fp8 = ROOT / name, name.endswith("fp8")
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), **options)
    for seed in itertools.count(first_seed):
        randomise(model, seed)
        write(model, folder, fp8=fp8)
        # Expected values come from the files as written, so that they vouch for the tensors' names too.
        loaded = AutoModelForCausalLM.from_pretrained(folder, config=model.config, **options)
        expected, margin = compute(loaded)
        if expected:
            break
    if fp8:
        (folder / "model.safetensors").unlink()
    if settings["eos_token_id"] is not None:
        write_text_files(folder, settings["vocab_size"])
    np.savez_compressed(folder / "expected.npz", **expected)
    if name in WITH_GRADIENTS:
        np.savez_compressed(folder / "gradients.npz", **gradients(loaded, torch.tensor(expected["tokens"]).long()))
    print(
        f"{name}: seed {seed}, closest call {margin:.1e}, {len(np.unique(expected['greedy']))} distinct greedy tokens"
    )


if __name__ == "__main__":
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    for number, (name, settings) in enumerate(VARIANTS.items()):
        if name in (sys.argv[1:] or VARIANTS):
            make(name, settings, first_seed=1000 * number)
