"""Devices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Sm:
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Device:
    platform: str
    name: str
    sm: Sm | None = None
    cores: int | None = None
    shared_memory: int | None = None
    memory: int | None = None
    driver: str | None = None


def describe(device: Any = None) -> Device:
    import jax

    device = device or jax.local_devices()[0]
    if device.platform == "gpu":
        return Device(
            "cuda",
            device.device_kind,
            Sm(*map(int, device.compute_capability.split("."))),
            device.core_count,
            getattr(device, "shared_memory_per_block_optin", 232448),
        )
    return Device(device.platform, device.device_kind)
