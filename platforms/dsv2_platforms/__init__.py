"""Devices, toolchains and the gate that a kernel passes before it serves a call. Knows no operation and no model.

Names are imported on first use, so that the errors can be had without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsv2_platforms.errors import Error, KernelFallbackWarning, KernelUnavailable

if TYPE_CHECKING:
    from dsv2_platforms.candidate import Candidate, Requires, Target, trial_target
    from dsv2_platforms.compare import compare_by_dtype, mismatch
    from dsv2_platforms.custom_call import CustomCall
    from dsv2_platforms.devices import Device, Sm, describe
    from dsv2_platforms.operation import Operation

_HOMES = {
    "candidate": ("Candidate", "Requires", "Target", "trial_target"),
    "compare": ("compare_by_dtype", "mismatch"),
    "custom_call": ("CustomCall",),
    "devices": ("Device", "Sm", "describe"),
    "operation": ("Operation",),
}

__all__ = [
    "Candidate",
    "CustomCall",
    "Device",
    "Error",
    "KernelFallbackWarning",
    "KernelUnavailable",
    "Operation",
    "Requires",
    "Sm",
    "Target",
    "compare_by_dtype",
    "describe",
    "mismatch",
    "trial_target",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
