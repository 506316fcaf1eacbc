"""The few things that only NVIDIA's driver can tell us about a card."""

import ctypes
import functools
from pathlib import Path
from typing import Any

_MULTIPROCESSOR_COUNT = 16
_INTEGRATED = 18
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    if code := library.cuInit(0):
        raise OSError(f"cuInit returned {code}")
    return library


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise OSError(f"{function} returned {code}")


def _query(function: str, kind: Any, *arguments: Any) -> int:
    result = kind()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def measure(ordinal: int) -> dict[str, Any]:
    """The fields of a `Device` that the driver reports; none if it cannot be asked."""
    try:
        card = _query("cuDeviceGet", ctypes.c_int, ordinal)
        api = _query("cuDriverGetVersion", ctypes.c_int)
        module = Path("/sys/module/nvidia/version")
        release = f"{module.read_text().strip()}, " if module.exists() else ""
        return {
            "cores": _query("cuDeviceGetAttribute", ctypes.c_int, _MULTIPROCESSOR_COUNT, card),
            "shared_memory": _query("cuDeviceGetAttribute", ctypes.c_int, _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, card),
            "memory": _query("cuDeviceTotalMem_v2", ctypes.c_size_t, card),
            "shares_host_memory": bool(_query("cuDeviceGetAttribute", ctypes.c_int, _INTEGRATED, card)),
            "driver": f"{release}CUDA {api // 1000}.{api % 1000 // 10}",
            "cuda_major": api // 1000,
        }
    except OSError:
        return {}


def free_bytes(ordinal: int) -> int | None:
    """The memory that no process has taken, which is all that a probe's child can use."""
    try:
        card = _query("cuDeviceGet", ctypes.c_int, ordinal)
        context = _query("cuDevicePrimaryCtxRetain", ctypes.c_void_p, card)
        try:
            _call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
            free = _query("cuMemGetInfo_v2", ctypes.c_size_t, ctypes.byref(ctypes.c_size_t()))
            _query("cuCtxPopCurrent_v2", ctypes.c_void_p)
        finally:
            _call("cuDevicePrimaryCtxRelease_v2", card)
    except OSError:
        return None
    return free
