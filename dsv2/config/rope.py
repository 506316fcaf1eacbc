"""The rotary embedding's frequencies and scales, with and without YaRN."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jaxtyping import Float64

from dsv2.config.fields import Fields, is_number
from dsv2.errors import Error


@dataclass(frozen=True)
class Yarn:
    """Stretches the slow pairs by `factor` and leaves the fast ones. The defaults are DeepSeek's."""

    factor: float
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def gain(self, mscale: float) -> float:
        return 0.1 * mscale * math.log(max(self.factor, 1.0)) + 1.0

    def stretch(self, width: int, theta: float) -> Float64[np.ndarray, " pairs"]:
        def pair_turning(turns: float) -> float:
            wavelength = self.original_max_position_embeddings / (2 * math.pi * turns)
            return width * math.log(wavelength) / (2 * math.log(theta))

        low = max(math.floor(pair_turning(self.beta_fast)), 0)
        high = min(math.ceil(pair_turning(self.beta_slow)), width - 1)
        ramp = np.clip((np.arange(width // 2) - low) / (high - low or 1e-3), 0, 1)
        return 1 - ramp + ramp / self.factor


@dataclass(frozen=True)
class RopeConfig:
    theta: float = 10000.0
    yarn: Yarn | None = None
    pair_frequencies: tuple[float, ...] | None = None
    """Each pair's frequency, where they are no geometric series in `theta`."""

    def frequencies(self, width: int) -> Float64[np.ndarray, " pairs"]:
        """Radians per position for each of the `width // 2` pairs."""
        if self.pair_frequencies is not None:
            return np.array(self.pair_frequencies, np.float64)
        plain = self.theta ** (-np.arange(0, width, 2, dtype=np.float64) / width)
        return plain * self.yarn.stretch(width, self.theta) if self.yarn else plain

    @property
    def amplitude(self) -> float:
        """The factor on cos and sin."""
        return self.yarn.gain(self.yarn.mscale) / self.yarn.gain(self.yarn.mscale_all_dim) if self.yarn else 1.0

    @property
    def softmax_gain(self) -> float:
        """The factor on attention's logits."""
        return self.yarn.gain(self.yarn.mscale_all_dim) ** 2 if self.yarn else 1.0


def read_rope(config: Fields) -> RopeConfig:
    # transformers 5 writes `rope_parameters`; a `rope_scaling` beside it was added by hand, and wins there too.
    table = Fields({**config.table("rope_parameters").values, **config.table("rope_scaling").values})
    named = config.table("rope_scaling") if config.table("rope_scaling").values else table
    if "factor" in named and "rope_type" not in named and "type" not in named:
        raise Error('The rope has a factor but no rope_type. For YaRN, add "rope_type": "yarn" beside it.')
    kinds = ("default", "yarn", "per_pair", *(["longrope"] if _only_divides_frequencies(table) else []))
    kind = named.choice("rope_type", kinds, named.get("type", "default"))
    theta = table.number("rope_theta", config.get("rope_theta", 10000.0))
    if theta <= 1:
        raise Error(f"rope_theta must be above 1, not {theta}.")
    table.choice("partial_rotary_factor", (1,), config.get("partial_rotary_factor", 1))
    config.choice("rope_interleave", (True,), True)
    if kind == "default":
        return RopeConfig(theta)
    if kind == "longrope":
        factors = np.array(table.get("short_factor"), np.float64)
        divided = RopeConfig(theta).frequencies(2 * len(factors)) / factors
        return RopeConfig(theta, pair_frequencies=tuple(divided.tolist()))
    if kind == "per_pair":
        frequencies = table.get("frequencies")
        if not (isinstance(frequencies, list) and all(map(is_number, frequencies))):
            raise Error("The rope's frequencies must be a list of numbers.")
        return RopeConfig(theta, pair_frequencies=tuple(map(float, frequencies)))
    table.choice("truncate", (True,), True)
    if "attention_factor" in table:
        raise Error("YaRN's attention_factor is not supported. Give mscale and mscale_all_dim.")
    yarn = Yarn(
        factor=table.number("factor"),
        original_max_position_embeddings=table.integer("original_max_position_embeddings", 4096),
        beta_fast=table.number("beta_fast", Yarn.beta_fast),
        beta_slow=table.number("beta_slow", Yarn.beta_slow),
        mscale=table.number("mscale", Yarn.mscale, zero=True),
        mscale_all_dim=table.number("mscale_all_dim", Yarn.mscale_all_dim, zero=True),
    )
    return RopeConfig(theta, yarn)


def _only_divides_frequencies(table: Fields) -> bool:
    """Whether a longrope is the same at every length, which is how transformers can be told each pair's frequency."""
    factors = table.values.get("short_factor")
    is_fixed = factors == table.values.get("long_factor") and table.values.get("attention_factor") == 1
    return is_fixed and isinstance(factors, list) and all(is_number(factor) and factor > 0 for factor in factors)


def write_rope(rope: RopeConfig) -> dict[str, Any]:
    table: dict[str, Any] = {"rope_type": "default", "rope_theta": rope.theta}
    if rope.pair_frequencies is not None:
        return table | {"rope_type": "per_pair", "frequencies": list(rope.pair_frequencies)}
    return table | {"rope_type": "yarn", **asdict(rope.yarn)} if rope.yarn else table
