"""PEFT's `adapter_config.json`: each adapter's rank and scale, and a refusal of all that is more than plain LoRA."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model.lora import Update

_READ = {"peft_type", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias"}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    # The tensors show what these chose.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These bear only on training, or on an option that is refused.
    *("lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA and LoftQ, change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class PeftConfig:
    rank: int
    alpha: float
    ranks: Mapping[re.Pattern[str], int]
    alphas: Mapping[re.Pattern[str], float]
    rank_stabilised: bool

    @classmethod
    def read(cls, fields: Fields) -> "PeftConfig":
        """An option that is unknown here, as a newer PEFT's may be, must be switched off."""
        fields.choice("peft_type", ["LORA"])
        fields.choice("task_type", ["CAUSAL_LM"], "CAUSAL_LM")
        fields.choice("bias", ["none"], "none")
        fields.choice("init_lora_weights", _PLAIN_STARTS, True)
        for key, value in fields.values.items():
            if value not in (None, False, [], {}) and key not in _READ | _WITHOUT_EFFECT:
                raise Error(f"{key} is {value!r:.80}, which dsv2 does not implement. Merge the adapter with PEFT.")
        ranks, alphas = fields.table("rank_pattern"), fields.table("alpha_pattern")
        return cls(
            fields.integer("r", 8),
            fields.number("lora_alpha", 8, zero=True),
            {_pattern(key): ranks.integer(key) for key in ranks.values},
            {_pattern(key): alphas.number(key, zero=True) for key in alphas.values},
            fields.flag("use_rslora", False),
        )

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """For the module or parameter that transformers calls `name`."""
        rank = next((rank for pattern, rank in self.ranks.items() if pattern.match(name)), self.rank)
        alpha = next((alpha for pattern, alpha in self.alphas.items() if pattern.match(name)), self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def write_peft_config(modules: Mapping[str, Update], parameters: Mapping[str, Update]) -> dict[str, Any]:
    """Both are by their names in transformers, which holds routers and routed experts as bare parameters."""
    settings = {name: (each.rank, each.rank * each.scale) for name, each in {**modules, **parameters}.items()}
    [((rank, alpha), _)] = Counter(settings.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): own for name, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, (_, own) in settings.items() if own != alpha},
        "target_modules": list(modules),
        "target_parameters": list(parameters) or None,
    }


def _pattern(key: str) -> re.Pattern[str]:
    try:
        return re.compile(rf"(.*\.)?({key})$")
    except re.error as error:
        raise Error(f"The pattern {key!r:.80} is not a regular expression: {error.msg}.") from None
