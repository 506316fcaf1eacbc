"""PEFT's `adapter_config.json`: each adapter's rank and scale, and a refusal of all that is more than plain LoRA."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.model.lora import Update
from dsv2.text.assets import as_list

_READ = {
    *("peft_type", "task_type", "bias", "init_lora_weights", "r", "lora_alpha", "use_rslora"),
    *("rank_pattern", "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
}
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("target_parameters", "layers_pattern"),  # The tensors show what these chose.
    # These bear only on training, or on an option that is refused.
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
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
    targeted: re.Pattern[str]
    excluded: re.Pattern[str]
    layers: Sequence[int]
    """Those that are targeted. If there are none, all are."""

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
            {_ending(key): ranks.integer(key) for key in ranks.values},
            {_ending(key): alphas.number(key, zero=True) for key in alphas.values},
            fields.flag("use_rslora", False),
            _modules(fields, "target_modules"),
            _modules(fields, "exclude_modules"),
            as_list(fields.values.get("layers_to_transform")),
        )

    def targets(self, name: str) -> bool:
        """Whether PEFT would apply an adapter to the linear module that transformers calls `name`."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        in_layers = not (layer and self.layers) or int(layer[1]) in self.layers
        return in_layers and bool(self.targeted.fullmatch(name)) and not self.excluded.fullmatch(name)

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


def _modules(fields: Fields, key: str) -> re.Pattern[str]:
    """PEFT takes a regular expression for a module's whole name, or a list of endings."""
    if isinstance(given := fields.get(key, []), str):
        return _compiled(".*" if given == "all-linear" else given)
    return _ending("|".join(re.escape(str(name)) for name in as_list(given)))


def _ending(pattern: str) -> re.Pattern[str]:
    return _compiled(rf"(.*\.)?({pattern})$")


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise Error(f"The pattern {pattern!r:.80} is not a regular expression: {error.msg}.") from None
