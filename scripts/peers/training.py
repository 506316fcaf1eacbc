"""PEFT on transformers at DeepSeek-V2-Lite's shape, timed as `dsv2 bench lora` times ours."""

import peft
import torch
import transformers
from peers.model import v2_lite

from dsv2.bench.measure import rested_seconds
from dsv2.bench.training import RANK, lora_name

LENGTH = 4096
ATTENTION = ["q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def step_seconds(base: transformers.PreTrainedModel, experts: bool, length: int = LENGTH) -> float:
    """With PEFT's defaults: float32 adapters, and no checkpointing."""
    config = peft.LoraConfig(r=RANK, target_modules=ATTENTION, target_parameters=EXPERTS if experts else None)
    model = peft.get_peft_model(base, config).train()
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    tokens = torch.randint(base.config.vocab_size, (1, length), device=base.device)

    def step() -> torch.Tensor:
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach() + 0  # Enqueued last, so reading it waits for the whole step.

    seconds = rested_seconds(step, wait=torch.Tensor.item)
    model.unload()
    return seconds


def figures() -> dict[str, float]:
    base = v2_lite()
    return {lora_name(LENGTH, experts): step_seconds(base, experts) for experts in (False, True)}
