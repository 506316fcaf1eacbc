"""Opens what dsv2 exports with transformers and PEFT, and compares their float32 logits with ours.

    pip install . torch transformers peft
    python scripts/check_exports.py [MODEL ...]      # "default" is the default model. With none, the tests' tiny ones.

Each model gets random adapters on every projection that takes one. The exit status is 1 if any logits differ by more
than 1e-4 of the largest, or if transformers finds a tensor missing or left over.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import dsv2
from dsv2.text import Tokenizer

DATA = Path(__file__).parents[1] / "tests" / "data"
TINY = [*sorted((DATA / "checkpoints").iterdir()), DATA / "llama", DATA / "quantised/awq", DATA / "quantised/kimi-k2.5"]
TOLERANCE = 1e-4
CHAT = [{"role": "user", "content": "Zoë keeps 312 bees.\n\nWhy?"}]


def with_random_adapters(model: dsv2.Model) -> dsv2.Model:
    rngs, is_llama = nnx.Rngs(0), model.config.rope.pair_frequencies is not None
    dsv2.add_lora(model, ["*_proj"] if is_llama else ["*"], rank=2, alpha=3, rngs=rngs)
    factors = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda a: a + 0.02 * jax.random.normal(rngs.params(), a.shape), factors))
    return model


def in_transformers(folder: Path) -> torch.nn.Module:
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(folder, **options)
    if any(report.values()):
        sys.exit(f"transformers reports {report}")
    return model


def differences(source: str | Path | None, scratch: Path) -> Iterator[tuple[str, float]]:
    model = dsv2.load(source, dtype="float32")
    tokens = np.random.default_rng(0).integers(5, model.config.vocab_size, (1, 24))

    def difference(theirs: torch.nn.Module) -> float:
        ours = np.asarray(jax.jit(dsv2.Model.__call__)(model, tokens))
        with torch.no_grad():
            return np.abs(theirs(torch.tensor(tokens)).logits.numpy() - ours).max() / np.abs(ours).max()

    dsv2.save(model, scratch / "base", format="safetensors")
    yield "plain", difference(in_transformers(scratch / "base"))
    if model.assets and model.assets.tokenizer:
        ids = AutoTokenizer.from_pretrained(scratch / "base").apply_chat_template(CHAT, add_generation_prompt=True)
        yield "chat prompt", float(ids["input_ids"] != Tokenizer(model.assets).encode_chat(CHAT))
    with_random_adapters(model)
    dsv2.save(model, scratch / "merged", format="safetensors")
    yield "merged", difference(in_transformers(scratch / "merged"))
    dsv2.save(model, scratch / "adapter", format="peft")
    yield "PEFT", difference(PeftModel.from_pretrained(in_transformers(scratch / "base"), scratch / "adapter"))


if __name__ == "__main__":
    logging.disable_progress_bar()
    found: list[float] = []
    for source in sys.argv[1:] or TINY:
        with tempfile.TemporaryDirectory() as scratch:
            results = dict(differences(None if source == "default" else source, Path(scratch)))
        print(f"{Path(source).name}: {', '.join(f'{name} {value:.1e}' for name, value in results.items())}", flush=True)
        found += results.values()
    sys.exit(not all(value <= TOLERANCE for value in found))
