"""The only place where a custom call is given a name that XLA can find.

`register_ffi_target` succeeds even on a machine with no GPU, so a name proves nothing by itself. A library is tried
under a private name; only the gate asks for the public one, after the probe has passed.
"""

import ctypes
import threading
from pathlib import Path

import jax

from dsv2_platforms.candidate import Target
from dsv2_platforms.custom_call import CustomCall, build
from dsv2_platforms.devices import Device, describe, platform_named
from dsv2_platforms.errors import BuildFailed, NotBuilt

_lock = threading.Lock()
_registered: set[tuple[str, str]] = set()


def _register(library: ctypes.CDLL, symbol: str, name: str, platform: str) -> None:
    """Registers a handler, with its twin `<symbol>Record` if it has one, which adds its kernels to a CUDA graph.

    JAX passes no such twin on to a GPU plugin, so the library does, once `Introduce` has been shown to that plugin.
    """
    execute, record = getattr(library, symbol), getattr(library, f"{symbol}Record", None)
    if record and hasattr(library, "RegisterStages"):
        jax.ffi.register_ffi_target(f"{name}.introduce", jax.ffi.pycapsule(library.Introduce), platform=platform)
        library.RegisterStages.restype = ctypes.c_bool
        if library.RegisterStages(name.encode(), platform.encode(), execute, record):
            return
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(execute), platform=platform)


def register(library: Path, symbols: tuple[str, ...], target: Target) -> Target:
    """Makes `target.ffi(symbol)` callable for each of the library's handlers."""
    platform = platform_named(target.device.platform).ffi_name or target.device.platform
    try:
        loaded = ctypes.CDLL(str(library))
        for symbol in symbols:
            getattr(loaded, symbol)
    except (OSError, AttributeError) as error:
        if "cannot open shared object" in str(error):
            raise NotBuilt(f"{error}: install the package that has this library") from error
        raise BuildFailed(f"the built library does not load: {error}") from error
    with _lock:
        for symbol in symbols:
            if (name := target.ffi(symbol), platform) not in _registered:
                _register(loaded, symbol, name, platform)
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
