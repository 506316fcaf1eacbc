"""DeepSeek-V2 and its descendants in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsv2.checkpoint import load, save
    from dsv2.config import Config
    from dsv2.errors import Error
    from dsv2.kernel_choice import set_kernels, use_kernels
    from dsv2.llm import LLM, Completion, Score
    from dsv2.model import Cache, Edit, Model
    from dsv2.model.lora import add_lora
    from dsv2.report import kernel_report

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Cache",
    "Completion",
    "Config",
    "Edit",
    "Error",
    "Model",
    "Score",
    "add_lora",
    "kernel_report",
    "load",
    "save",
    "set_kernels",
    "use_kernels",
]

# Names resolve on first use, so that `dsv2 --help` answers without importing JAX.
_HOMES = {
    "LLM": "dsv2.llm",
    "Cache": "dsv2.model",
    "Completion": "dsv2.llm",
    "Config": "dsv2.config",
    "Edit": "dsv2.model",
    "Error": "dsv2.errors",
    "Model": "dsv2.model",
    "Score": "dsv2.llm",
    "add_lora": "dsv2.model.lora",
    "kernel_report": "dsv2.report",
    "load": "dsv2.checkpoint",
    "save": "dsv2.checkpoint",
    "set_kernels": "dsv2.kernel_choice",
    "use_kernels": "dsv2.kernel_choice",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dsv2' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
