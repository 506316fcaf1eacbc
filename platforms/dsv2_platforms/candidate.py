"""What a kernel's author declares. Declaring builds, loads and registers nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dsv2_platforms.custom_call import CustomCall
from dsv2_platforms.devices import Device, Sm
from dsv2_platforms.errors import Error
from dsv2_platforms.toolchain import TOOLS


@dataclass(frozen=True)
class Target:
    """What a candidate is being built for."""

    device: Device
    interpret: bool = False
    namespace: str = "dsv2_unregistered"

    def ffi(self, symbol: str) -> str:
        """The name to give `jax.ffi.ffi_call`: a private one in a probe, the public one once registered."""
        return f"{self.namespace}.{symbol}"


@dataclass(frozen=True)
class Requires:
    """What a device must have. A bar on one vendor's version says nothing about the devices of another."""

    platforms: tuple[str, ...] | None = None
    min_sm: Sm | None = None
    exact_sm: Sm | None = None
    min_tpu: int | None = None
    tools: tuple[str, ...] = ()  # "ptxas" for Mosaic GPU, "cudnn"; a custom call's compiler is implied

    def __post_init__(self) -> None:
        if unknown := set(self.tools) - TOOLS.keys():
            raise Error(f"A kernel can require the tools {', '.join(TOOLS)}, but not {', '.join(sorted(unknown))}.")

    def refusal(self, device: Device) -> str | None:
        if self.platforms is not None and device.platform not in self.platforms:
            return f"needs {' or '.join(self.platforms)}, and this device is {device.platform}"
        if device.sm is not None:
            if self.exact_sm is not None and device.sm != self.exact_sm:
                return f"needs SM {self.exact_sm} exactly, and this device has SM {device.sm}"
            if self.min_sm is not None and device.sm < self.min_sm:
                return f"needs SM {self.min_sm} or later, and this device has SM {device.sm}"
        if device.tpu_generation is not None and self.min_tpu is not None and device.tpu_generation < self.min_tpu:
            return f"needs TPU v{self.min_tpu} or later, and this device is v{device.tpu_generation}"
        return None


def _accepts_all(signature: Any) -> None:
    return None


@dataclass(frozen=True)
class Candidate[S]:
    """One implementation of an operation whose signatures have the type S."""

    name: str
    run: Callable[..., Any]  # run(target, signature, *arrays)
    requires: Requires = Requires()
    accepts: Callable[[S], str | None] = _accepts_all  # None, or the reason for refusing
    shared_memory: Callable[[S], int] | None = None
    custom_call: CustomCall | None = None
    # In place of the operation's, if those do not reach every path that this kernel picks by its arrays' sizes.
    examples: Callable[[S], Sequence[tuple[Any, ...]]] | None = None
    # More flags for the custom call's compiler, where a signature needs a build of its own.
    flags: Callable[[S], tuple[str, ...]] | None = None

    def call_for(self, signature: S) -> CustomCall | None:
        """The custom call as it is built for one signature."""
        if self.custom_call is None or self.flags is None:
            return self.custom_call
        return replace(self.custom_call, flags=(*self.custom_call.flags, *self.flags(signature)))

    def refusal(self, signature: S, device: Device) -> str | None:
        """Why this cannot serve the signature on the device, as far as can be told without building it."""
        if reason := self.requires.refusal(device) or self.accepts(signature):
            return reason
        if self.shared_memory is not None and device.shared_memory is not None:
            needed = self.shared_memory(signature)
            if needed > device.shared_memory:
                return f"needs {needed:,} B of shared memory, and this device has {device.shared_memory:,} B"
        return None

    @property
    def interpretable(self) -> bool:
        return self.custom_call is None and "cudnn" not in self.requires.tools
