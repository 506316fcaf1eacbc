"""Stand-ins for the JAX devices of machines that the tests do not have, and what is measured of them.

The H100's figures were read off a card. The others are the vendors' published ones.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from jax.experimental import topologies

from dsv2_platforms.devices import measure

# What XLA needs to compile for an H100 that is not there.
H100_TARGET = Path(__file__).parent / "data" / "h100_target.txt"


def absent_h100s(count=1, memory=None):
    """Devices that can be compiled for. With more `memory`, in bytes, they stand for H200s."""
    target = H100_TARGET.read_text()
    if memory:
        target = re.sub(r"device_memory_size: \d+", f"device_memory_size: {memory}", target)
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


@dataclass(frozen=True)
class Client:
    platform_version: str


@dataclass(frozen=True)
class Card:
    device_kind: str
    compute_capability: str
    core_count: int
    shared_memory_per_block_optin: int
    client: Client = Client("PJRT C API\ncuda 13000")
    platform: str = "gpu"


@dataclass(frozen=True)
class Chip:
    platform: str
    device_kind: str


JAX_DEVICES = {
    "T4": Card("Tesla T4", "7.5", 40, 65_536),
    "A100": Card("NVIDIA A100-SXM4-80GB", "8.0", 108, 166_912),
    "L4": Card("NVIDIA L4", "8.9", 58, 101_376),
    "H100": Card("NVIDIA H100 80GB HBM3", "9.0", 132, 232_448),
    "B200": Card("NVIDIA B200", "10.0", 148, 232_448),
    "RTX 5090": Card("NVIDIA GeForce RTX 5090", "12.0", 170, 101_376),
    "GB10": Card("NVIDIA GB10", "12.1", 48, 101_376),
    "MI300": Card("AMD Instinct MI300X", "gfx942", 304, 65_536, Client("PJRT C API\nrocm 70000")),
    "TPU v5e": Chip("tpu", "TPU v5 lite"),
    "TPU v6e": Chip("tpu", "TPU v6 lite"),
    "TPU v5p": Chip("tpu", "TPU v5"),
    "unknown": Chip("abacus", "Abacus 9.0"),
}
DEVICES = {name: measure(device) for name, device in JAX_DEVICES.items()}
