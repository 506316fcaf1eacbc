"""The few things for which we go to NVIDIA's driver: facts about a card, and a quick way to read a result."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_MULTIPROCESSOR_COUNT = 16
_INTEGRATED = 18
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_NON_BLOCKING = 1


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


@contextmanager
def _within(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
    try:
        yield
    finally:
        _query("cuCtxPopCurrent_v2", ctypes.c_void_p)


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
            with _within(context):
                free = _query("cuMemGetInfo_v2", ctypes.c_size_t, ctypes.byref(ctypes.c_size_t()))
        finally:
            _call("cuDevicePrimaryCtxRelease_v2", card)
    except OSError:
        return None
    return free


class Stream:
    """One of our own, in the context that XLA uses for the card."""

    def __init__(self, ordinal: int) -> None:
        card = _query("cuDeviceGet", ctypes.c_int, ordinal)
        self._context = _query("cuDevicePrimaryCtxRetain", ctypes.c_void_p, card)
        with _within(self._context):
            self.handle = _query("cuStreamCreate", ctypes.c_void_p, _NON_BLOCKING)
        weakref.finalize(self, _library().cuStreamDestroy_v2, ctypes.c_void_p(self.handle))

    def read(self, address: int, into: memoryview) -> None:
        """Waits for all that the stream has been told to, and then copies from the card."""
        stream, size = ctypes.c_void_p(self.handle), into.nbytes
        host = (ctypes.c_char * size).from_buffer(into)
        with _within(self._context):
            _call("cuStreamSynchronize", stream)  # A copy that waited could hold up the driver's other callers.
            _call("cuMemcpyDtoHAsync_v2", host, ctypes.c_uint64(address), ctypes.c_size_t(size), stream)
            _call("cuStreamSynchronize", stream)
