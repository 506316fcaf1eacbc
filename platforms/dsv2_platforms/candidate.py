"""What a kernel's author declares. Declaring builds, loads and registers nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dsv2_platforms.custom_call import CustomCall, load
from dsv2_platforms.devices import Device, Sm, describe


@dataclass(frozen=True)
class Target:
    device: Device
    interpret: bool = False
    namespace: str = "dsv2"

    def ffi(self, symbol: str) -> str:
        return f"{self.namespace}.{symbol}"


@dataclass(frozen=True)
class Requires:
    platforms: tuple[str, ...] | None = None
    min_sm: Sm | None = None
    exact_sm: Sm | None = None
    min_tpu: int | None = None
    tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate[S]:
    name: str
    run: Callable[..., Any]
    requires: Requires = Requires()
    accepts: Callable[[S], str | None] = lambda signature: None
    shared_memory: Callable[[S], int] | None = None
    custom_call: CustomCall | None = None


def trial_target(custom_call: CustomCall | None = None, device: Device | None = None) -> Target:
    device = device or describe()
    return Target(device, namespace=load(custom_call, device) if custom_call else "dsv2")
