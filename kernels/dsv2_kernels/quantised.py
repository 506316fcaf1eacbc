"""Quantised weights: 8-bit or 4-bit codes, and a scale for each block of them.

    weight[n, k] = (code[n, k] - zero[n // rows, k // group]) * scale[n // rows, k // group]

Codes lie as a plain weight does, [..., out, in], so a row is contiguous and one 16-byte load holds 16 or 32
neighbouring inputs. Blocks tile the weight exactly, so neither a kernel nor a device's slice ever meets part of one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from dsv2_platforms import Error

BITS = {"fp8": 8, "int8": 8, "int4": 4}


@dataclass(frozen=True)
class Format:
    """All that is static about a quantised weight, apart from its shape."""

    codes: str
    """One of `BITS`. "fp8" is e4m3. "int8" and "int4" are unsigned, and a byte's first int4 code is its low nibble."""
    rows: int
    """How many outputs share a scale."""
    group: int
    """How many inputs share a scale."""
    scale_dtype: str = "float32"
    zeros: bool = False
    """Whether each block has its own zero point. If not, all have `usual_zero`."""

    @property
    def codes_per_byte(self) -> int:
        return 8 // BITS[self.codes]

    @property
    def usual_zero(self) -> int:
        return 0 if self.codes == "fp8" else 2 ** (BITS[self.codes] - 1)

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a weight. A partial block, as files have them, counts."""
        return (*shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.group))

    def within(self, shape: tuple[int, ...]) -> "Format":
        """The same format, with blocks no larger than a whole weight of this shape."""
        return replace(self, rows=min(self.rows, shape[-2]), group=min(self.group, shape[-1]))

    def tiling(self, shape: tuple[int, ...]) -> "Format":
        """The format with the largest blocks that tile both these blocks and a weight of this shape."""
        return replace(self, rows=math.gcd(self.rows, shape[-2]), group=math.gcd(self.group, shape[-1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantised:
    """A matrix, or a stack of them. `shape`, `dtype` and `size` are those of the weight that it stands for."""

    values: UInt8[Array, "... out bytes"]
    """Bytes even for fp8, because a backend with no fp8 arithmetic would widen a whole stack to slice it."""
    scales: Float[Array, "... out/rows in/group"]
    """On a GPU their magnitude must be below 255 for fp8, and below 127 for integer codes in float16."""
    zeros: UInt8[Array, "... out/rows in/group"] | None
    format: Format = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.values.shape[-1] * self.format.codes_per_byte)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def actual_format(self) -> Format:
        """`format`, with the scales' dtype and the zero points that it now has: a user may have cast its leaves."""
        return replace(self.format, scale_dtype=self.scales.dtype.name, zeros=self.zeros is not None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, expert: Any) -> "Quantised":
        """One matrix of a stack. `[...]` is the whole, as for an array."""
        if expert is ...:
            return self
        if self.ndim != 3 or isinstance(expert, tuple):
            raise TypeError("Only a stack of quantised weights can be indexed, by expert. Call unpack() for an array.")
        return jax.tree.map(lambda part: part[expert], self)

    def astype(self, dtype: DTypeLike) -> "Quantised":
        """The same codes, to be unpacked into another dtype."""
        return replace(self, dtype=jnp.dtype(dtype))

    def unpack(self) -> Float[Array, "... out in"]:
        """The weight, computed in float32 and rounded once. No gradient reaches the scales."""
        if self.format.codes == "fp8":
            codes = jax.lax.bitcast_convert_type(self.values, jnp.float8_e4m3fn)
        elif self.format.codes == "int4":
            codes = (self.values[..., None] >> jnp.array([0, 4], jnp.uint8)) & 15
        else:
            codes = self.values
        *stack, bands, groups = self.scales.shape
        blocks = codes.astype(jnp.float32).reshape(*stack, bands, self.format.rows, groups, self.format.group)
        zeros = self.format.usual_zero if self.zeros is None else self.zeros[..., None, :, None].astype(jnp.float32)
        scales = jax.lax.stop_gradient(self.scales)[..., None, :, None].astype(jnp.float32)
        return ((blocks - zeros) * scales).reshape(self.shape).astype(self.dtype)

    def retiled(self, format: Format) -> "Quantised":
        """The same weight in smaller blocks, each with a copy of its scale."""
        down, across = self.format.rows // format.rows, self.format.group // format.group
        scales, zeros = jax.tree.map(lambda a: a.repeat(down, -2).repeat(across, -1), (self.scales, self.zeros))
        return replace(self, scales=scales, zeros=zeros, format=format)


type Weight = Float[Array, "... out in"] | Quantised
"""What operations take. A plain array is the simplest weight, and its format is None."""
type Formats = tuple[Format | None, ...] | None
"""The formats of a call's weights, in its signature. None if all are plain."""


def formats_of(weights: Iterable[Weight]) -> Formats:
    formats = tuple(_checked_format(weight) if isinstance(weight, Quantised) else None for weight in weights)
    return formats if any(formats) else None


def _checked_format(weight: Quantised) -> Format:
    """A kernel is built for the format, and would misread arrays that it does not describe."""
    format, shape = weight.actual_format, weight.shape
    if format.tiling(shape) != format:
        raise Error(f"blocks of {format.rows} x {format.group} do not tile a quantised weight of shape {shape}")
    for name, part in (("values", weight.values), ("zeros", weight.zeros)):
        if part is not None and part.dtype != np.uint8:
            raise Error(f"the {name} of a quantised weight must be uint8, not {part.dtype}")
    for name, part in (("scales", weight.scales), ("zeros", weight.zeros)):
        if part is not None and part.shape != format.grid(shape):
            raise Error(f"the {name} of a quantised weight must have shape {format.grid(shape)}, not {part.shape}")
    return format


def needs_plain_weights(formats: Formats) -> str | None:
    """The refusal of a candidate that cannot unpack."""
    codes = sorted({format.codes for format in formats or () if format})
    return f"reads only plain weights, not {' or '.join(codes)}" if codes else None


def unpacked(weight: Weight) -> Float[Array, "... out in"]:
    return weight.unpack() if isinstance(weight, Quantised) else weight


def unpacked_after(x: Array, weight: Weight) -> Float[Array, "... out in"]:
    """Unpacks only once x is computed. XLA could otherwise unpack every layer at the start, or ahead of a loop."""
    return jax.lax.optimization_barrier((x, weight))[1].unpack() if isinstance(weight, Quantised) else weight


def random_weight(rng: np.random.Generator, shape: tuple[int, ...], format: Format, dtype: DTypeLike) -> Quantised:
    """An example for the gate, with every finite code, and scales of both signs that keep a product's size near 1."""

    def draw(values: np.ndarray, shape: tuple[int, ...]) -> Any:
        # Drawing every element would take seconds. With a prime period, no two nearby rows are alike.
        return np.resize(rng.choice(values, 100_003), shape)

    finite = [byte for byte in range(256) if format.codes != "fp8" or byte % 128 != 127]
    values = draw(np.array(finite, np.uint8), (*shape[:-1], shape[-1] // format.codes_per_byte))
    spread = {"fp8": 100, "int8": 75, "int4": 5}[format.codes] * math.sqrt(shape[-1])
    scales = draw((np.linspace(-1.5, 1.5, 1000) / spread).astype(format.scale_dtype), format.grid(shape))
    zeros = draw(np.arange(2 * format.usual_zero, dtype=np.uint8), format.grid(shape)) if format.zeros else None
    return Quantised(values, scales, zeros, format, jnp.dtype(dtype))
