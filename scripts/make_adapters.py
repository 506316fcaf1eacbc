"""Writes the tiny adapters in tests/data/adapters, and the logits that PEFT computes with each.

Needs torch, transformers 5.27 and peft 0.22, and nothing from dsv2. Each folder's expected.npz holds tokens [1, 20] and
logits [1, 20, vocab], from float32 arithmetic on the base that `ADAPTERS` names.
"""

import itertools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from make_checkpoints import FP8_BLOCK, LEAST_MARGIN, ROOT, Margins, write_json
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

DATA, LENGTH, RANK = ROOT.parent, 20, 2
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "patterns": (
        "checkpoints/v2-lite",
        {
            "target_modules": ["q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "lm_head"],
            "target_parameters": ["mlp.experts.down_proj"],
            "rank_pattern": {"o_proj": 3},
            "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 1},
            "use_rslora": True,
        },
    ),
    "all-linear": ("checkpoints/v3.2", {"target_modules": "all-linear"}),
    "per-expert": ("checkpoints/v3-fp8", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
    "llama": ("llama", {"target_modules": "all-linear"}),
}


def plain_tensors(base: str) -> dict[str, torch.Tensor]:
    """In float32, with fp8 blocks multiplied by their scales."""
    stored = {name: t for path in (DATA / base).glob("*.safetensors") for name, t in load_file(path).items()}
    tensors = {name: t.float() for name, t in stored.items() if not name.endswith("_scale_inv")}
    for name, tensor in tensors.items():
        if (scales := stored.get(f"{name}_scale_inv")) is not None:
            tensor *= torch.kron(scales, torch.ones(FP8_BLOCK))[: tensor.shape[0], : tensor.shape[1]]
    return tensors


def load_base(base: str) -> PreTrainedModel:
    config = json.loads((DATA / base / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        save_file(plain_tensors(base), Path(folder, "model.safetensors"), {"format": "pt"})
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        return AutoModelForCausalLM.from_pretrained(folder, **options)


def write_with_peft(base: str, config: LoraConfig, folder: Path) -> None:
    model = get_peft_model(load_base(base), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()


def write_per_expert(base: str, config: LoraConfig, folder: Path) -> None:
    """As PEFT wrote adapters for transformers 4, where each expert was a module. Today's PEFT still reads them."""
    config.save_pretrained(folder)
    factors = {}
    for name, weight in sorted(plain_tensors(base).items()):
        if (module := name.removesuffix(".weight")).endswith(tuple(config.target_modules)):
            factors[f"base_model.model.{module}.lora_A.weight"] = 0.15 * torch.randn(RANK, weight.shape[1])
            factors[f"base_model.model.{module}.lora_B.weight"] = 0.15 * torch.randn(weight.shape[0], RANK)
    save_file({name: t.bfloat16() for name, t in factors.items()}, folder / "adapter_model.safetensors")


def make(name: str, base: str, options: dict[str, Any]) -> None:
    folder = DATA / "adapters" / name
    for seed in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(seed)
        config = LoraConfig(r=RANK, lora_alpha=3, task_type="CAUSAL_LM", **options)
        (write_per_expert if name == "per-expert" else write_with_peft)(base, config, folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": base})
        model = PeftModel.from_pretrained(load_base(base), folder)
        tokens = torch.randint(5, model.config.vocab_size, (1, LENGTH))
        with torch.no_grad(), Margins() as margins:
            logits = model(tokens, use_cache=False).logits
        if margins.least > 10 * LEAST_MARGIN:
            break
    with torch.no_grad(), model.disable_adapter():
        moved = (logits - model(tokens, use_cache=False).logits).abs().max() / logits.abs().max()
    np.savez_compressed(folder / "expected.npz", tokens=np.int32(tokens.tolist()), logits=logits.numpy())
    print(f"{name}: seed {seed}, closest call {margins.least:.1e}, the adapter moves the logits by {moved:.0%}")


if __name__ == "__main__":
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    for name, (base, options) in ADAPTERS.items():
        make(name, base, options)
