"""Describes a device by asking it. Each vendor's versions have a field of their own, so they cannot be confused."""

import functools
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from dsv2_platforms import cuda_driver
from dsv2_platforms.errors import Error


@dataclass(frozen=True, order=True)
class Sm:
    """An NVIDIA SM version. Ordering it against anything else raises TypeError."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Device:
    """What was measured of one device. None means that it has no such property or did not report it."""

    platform: str  # "cpu", "cuda", "rocm", "tpu", or whatever an unknown plug-in calls itself
    name: str
    sm: Sm | None = None
    cores: int | None = None  # a GPU's SMs
    shared_memory: int | None = None  # the bytes that one block may opt in to
    memory: int | None = field(default=None, compare=False, repr=False)
    driver: str | None = None
    cuda_major: int | None = None  # the newest CUDA that the driver runs
    gfx: str | None = None
    tpu_generation: int | None = None
    cpu_features: tuple[str, ...] = ()
    shares_host_memory: bool = False  # as the GPU of a GB10 or a Jetson does
    real_sm: Sm | None = None  # the card's own, where DSV2_AS_SM makes it act as another


@dataclass(frozen=True)
class Platform:
    """A class of devices."""

    measure: Callable[[Any], dict[str, Any]]
    ffi_name: str | None = None  # what XLA calls it when a custom call is registered
    shareable: bool = False  # whether a child can open a device that its parent holds
    gpu: bool = False  # whether XLA records graphs there, and passes slices to kernels in place


def _measure_cpu(device: Any) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    flags = re.search(r"^(?:flags|Features)\s*: (.+)", text, re.MULTILINE)
    vector_features = re.findall(r"\b(?:avx|amx|fma|asimd|sve|bf16)\w*", flags[1] if flags else "")
    return {
        "name": name[1] if name else platform.machine(),
        "cores": host_cores(),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "cpu_features": tuple(sorted(vector_features)),
    }


def _measure_accelerator(device: Any) -> dict[str, Any]:
    try:
        memory = (device.memory_stats() or {}).get("bytes_limit")
    except (AttributeError, RuntimeError):  # A device that exists only to be compiled for has no allocator.
        memory = None
    return {
        "cores": getattr(device, "core_count", None) or getattr(device, "num_cores", None),
        "shared_memory": getattr(device, "shared_memory_per_block_optin", None),
        "memory": memory,
        "driver": " ".join(_runtime(device).split()) or None,
    }


def _measure_cuda(device: Any) -> dict[str, Any]:
    version = re.match(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    ordinal = getattr(device, "local_hardware_id", None)
    return {
        **_measure_accelerator(device),
        **({} if ordinal is None else cuda_driver.measure(ordinal)),
        "sm": Sm(int(version[1]), int(version[2])) if version else None,
    }


def _measure_rocm(device: Any) -> dict[str, Any]:
    return {**_measure_accelerator(device), "gfx": getattr(device, "compute_capability", None)}


def _measure_tpu(device: Any) -> dict[str, Any]:
    generation = re.match(r"TPU ?v?(\d+)", device.device_kind)
    return {**_measure_accelerator(device), "tpu_generation": int(generation[1]) if generation else None}


PLATFORMS = {
    "cpu": Platform(_measure_cpu, "cpu", shareable=True),
    "cuda": Platform(_measure_cuda, "CUDA", shareable=True, gpu=True),
    "rocm": Platform(_measure_rocm, "ROCM", shareable=True, gpu=True),
    "tpu": Platform(_measure_tpu),
}


def platform_named(name: str) -> Platform:
    """A platform we have never heard of is asked only what any JAX device may answer."""
    return PLATFORMS.get(name) or Platform(_measure_accelerator)


def _runtime(device: Any) -> str:
    return getattr(getattr(device, "client", None), "platform_version", "")


def _platform_name(device: Any) -> str:
    if device.platform != "gpu":
        return device.platform
    # JAX calls every vendor's card "gpu", and fills `compute_capability` for AMD's too.
    clues = f"{_runtime(device)} {getattr(device, 'device_vendor', '')}".lower()
    if "rocm" in clues or getattr(device, "compute_capability", "").startswith("gfx"):
        return "rocm"
    return "cuda" if "cuda" in clues or "nvidia" in clues else "gpu"


# The shared memory that a block may have, by SM version, as NVIDIA's programming guide gives it.
_SHARED_MEMORY = {"8.0": 166_912, "8.6": 101_376, "8.9": 101_376, "10.0": 232_448, "12.0": 101_376, "12.1": 101_376}


def acting_as(device: Device, version: str) -> Device:
    """An NVIDIA card held to the kernels, the instructions and the shared memory that another SM version gets."""
    if version not in _SHARED_MEMORY:
        raise Error(f"DSV2_AS_SM must be one of {', '.join(_SHARED_MEMORY)}, not {version!r}.")
    assert device.sm is not None
    sm, shared_memory = Sm(*map(int, version.split("."))), _SHARED_MEMORY[version]
    if device.sm < min(sm, Sm(9, 0)):  # Our kernels for later cards use nothing newer than SM 9.0's instructions.
        raise Error(f"DSV2_AS_SM={version} needs instructions that {device.name} (SM {device.sm}) lacks.")
    if (device.shared_memory or 0) < shared_memory:
        raise Error(f"DSV2_AS_SM={version} needs {shared_memory:,} B of shared memory, which {device.name} lacks.")
    return replace(device, name=f"{device.name} as SM {sm}", sm=sm, shared_memory=shared_memory, real_sm=device.sm)


def measure(device: Any) -> Device:
    name = _platform_name(device)
    return Device(**{"platform": name, "name": device.device_kind, **platform_named(name).measure(device)})


@functools.cache
def _describe(device: Any) -> Device:
    measured, version = measure(device), os.environ.get("DSV2_AS_SM")
    return acting_as(measured, version) if version and measured.sm else measured


def describe(device: Any = None) -> Device:
    """The description of a JAX device; by default, of the one that this thread's computations run on."""
    if device is None:
        device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device if isinstance(device, Device) else _describe(device)


def attached(platform_name: str) -> list[Any]:
    """This process's JAX devices of one platform."""
    try:
        return jax.local_devices(backend=platform_name)
    except RuntimeError:
        return []


def host_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
