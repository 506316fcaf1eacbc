"""Devices, toolchains and the gate that a kernel passes before it serves a call. Knows no operation and no model.

Names are imported on first use, so that the errors can be had without importing JAX. Those that
`__all__` leaves out are for dsv2's own packages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dsv2_platforms.errors import Error, KernelFallbackWarning, KernelUnavailable

if TYPE_CHECKING:
    from dsv2_platforms.candidate import Candidate, Requires, Target
    from dsv2_platforms.choices import assume_device, set_kernels, use_kernels
    from dsv2_platforms.choices import current_choice as current_choice
    from dsv2_platforms.compare import compare_by_dtype, mismatch
    from dsv2_platforms.custom_call import CustomCall
    from dsv2_platforms.devices import Device, Sm, describe
    from dsv2_platforms.operation import Operation
    from dsv2_platforms.operation import calls_of as calls_of
    from dsv2_platforms.operation import declared_operations as declared_operations
    from dsv2_platforms.selection import Selection
    from dsv2_platforms.specification import Backward
    from dsv2_platforms.targets import trial_target
    from dsv2_platforms.usage import kernels_used as kernels_used
    from dsv2_platforms.usage import watch_kernels
    from dsv2_platforms.verdict import Status, Verdict

__all__ = [
    "Backward",
    "Candidate",
    "CustomCall",
    "Device",
    "Error",
    "KernelFallbackWarning",
    "KernelUnavailable",
    "Operation",
    "Requires",
    "Selection",
    "Sm",
    "Status",
    "Target",
    "Verdict",
    "assume_device",
    "compare_by_dtype",
    "describe",
    "mismatch",
    "set_kernels",
    "trial_target",
    "use_kernels",
    "watch_kernels",
]

_HOMES = {
    "candidate": ("Candidate", "Requires", "Target"),
    "choices": ("assume_device", "current_choice", "set_kernels", "use_kernels"),
    "compare": ("compare_by_dtype", "mismatch"),
    "custom_call": ("CustomCall",),
    "devices": ("Device", "Sm", "describe"),
    "operation": ("Operation", "calls_of", "declared_operations"),
    "selection": ("Selection",),
    "specification": ("Backward",),
    "targets": ("trial_target",),
    "usage": ("kernels_used", "watch_kernels"),
    "verdict": ("Status", "Verdict"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
