"""Between the padded batches that users hold and the packed rows that the layers take."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from dsv2.errors import Error


@dataclass(frozen=True)
class Packing:
    real: Bool[Array, "batch length"]

    @property
    def lengths(self) -> Int[Array, " batch"]:
        return self.real.sum(-1, dtype=jnp.int32)

    @property
    def _rows(self) -> Int[Array, "batch length"]:
        """Each token's packed row; out of range for padding."""
        return jnp.where(self.real, jnp.cumsum(self.real).reshape(self.real.shape) - 1, self.real.size)

    def pack(self, tokens: Int[Array, "batch length"]) -> Int[Array, " tokens"]:
        return jnp.zeros(tokens.size, jnp.int32).at[self._rows].set(tokens, mode="drop")

    def unpack(self, packed: Array) -> Array:
        """[tokens, ...] as [batch, length, ...], with 0 at the padding, or -1 if the values are indices."""
        blank = -1 if jnp.issubdtype(packed.dtype, jnp.integer) else 0
        return packed.at[self._rows].get(mode="fill", fill_value=blank)


def integers(values: ArrayLike, name: str, axes: tuple[str, ...]) -> Int[Array, "..."]:
    """`values` as int32, once it is known to be integers with these axes."""
    shape = f"[{', '.join(axes)}]"
    try:
        array = jnp.asarray(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"{name} must be an array of integers, {shape}: {error}") from None
    if array.ndim != len(axes) or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
        raise Error(f"{name} must be integers of shape {shape}, not {array.dtype}{list(array.shape)}")
    if isinstance(values, np.ndarray):  # JAX narrows 64 bits without a word.
        check_range(values, name, -(2**31), 2**31 - 1)
    return array.astype(jnp.int32)


def real_tokens(mask: ArrayLike | None, shape: tuple[int, ...]) -> Bool[Array, "batch length"]:
    try:
        values = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"mask must be an array of booleans, [batch, length]: {error}") from None
    if values.shape != shape:
        raise Error(f"mask has shape {list(values.shape)}, but tokens has {list(shape)}")
    # An additive mask of 0 and -inf would be read the wrong way round.
    if not isinstance(values, jax.core.Tracer) and not np.isin(np.asarray(values), (0, 1)).all():
        raise Error("mask must be 1 or true at tokens, and 0 or false at padding")
    return values.astype(bool)


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number that is known outside jit, not {value!r}") from None


def check_range(values: Array | np.ndarray, name: str, low: int, high: int) -> None:
    """Refuses values outside low..high, where they are known: under `jit` they are not."""
    if isinstance(values, jax.core.Tracer):
        return
    known = np.asarray(values)
    if (outside := known[(known < low) | (known > high)]).size:
        raise Error(f"{name} must lie between {low} and {high}, but one is {outside[0]}")
