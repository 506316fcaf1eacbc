"""The only place where a custom call is given a name that XLA can find.

`register_ffi_target` succeeds even on a machine with no GPU, so a name proves nothing by itself. A library is tried
under a private name; only the gate asks for the public one, after the probe has passed.
"""

import ctypes
import threading
from pathlib import Path
from typing import Any

import jax

from dsv2_platforms.candidate import Target
from dsv2_platforms.custom_call import CustomCall, build
from dsv2_platforms.devices import Device, describe, platform_named
from dsv2_platforms.errors import BuildFailed, NotBuilt

_lock = threading.Lock()
_registered: set[tuple[str, str]] = set()


def _stages(library: ctypes.CDLL, symbol: str) -> dict[str, Any]:
    """A handler, and the twin named `<symbol>Record`, if there is one, that adds its kernels to a CUDA graph."""
    stages = {"execute": jax.ffi.pycapsule(getattr(library, symbol))}
    if recorder := getattr(library, f"{symbol}Record", None):
        stages["record"] = jax.ffi.pycapsule(recorder)
    return stages


def register(library: Path, symbols: tuple[str, ...], target: Target) -> Target:
    """Makes `target.ffi(symbol)` callable for each of the library's handlers."""
    platform = platform_named(target.device.platform).ffi_name or target.device.platform
    try:
        loaded = ctypes.CDLL(str(library))
        handlers = {target.ffi(symbol): _stages(loaded, symbol) for symbol in symbols}
    except (OSError, AttributeError) as error:
        if "cannot open shared object" in str(error):
            raise NotBuilt(f"{error}: install the package that has this library") from error
        raise BuildFailed(f"the built library does not load: {error}") from error
    with _lock:
        for name, handler in handlers.items():
            if (name, platform) not in _registered:
                jax.ffi.register_ffi_target(name, handler, platform=platform)
                _registered.add((name, platform))
    return target


def private_target(library: Path, symbols: tuple[str, ...], device: Device) -> Target:
    return register(library, symbols, Target(device, namespace=f"dsv2_trial.{library.stem}"))


def trial_target(custom_call: CustomCall | None = None, device: Device | None = None) -> Target:
    """A target for tuning a kernel that has passed no gate. Its custom call is loaded under a private name."""
    device = describe(device)
    if custom_call is None:
        return Target(device)
    return private_target(build(custom_call, device), custom_call.symbols, device)
