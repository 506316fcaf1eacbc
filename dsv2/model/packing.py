"""Between the padded batches that users hold and the packed rows that attention takes, and checks on both."""

import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from dsv2.errors import Error


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packing:
    real: Bool[Array, "batch length"]

    @property
    def _places(self) -> Int[Array, " tokens"]:
        """Where each row of the flattened batch goes: the real ones first, in order, and then the padding."""
        real = self.real.ravel()
        return jnp.where(real, jnp.cumsum(real), real.sum() + jnp.cumsum(~real)) - 1

    def pack(self, rows: Array) -> Array:
        order = jnp.zeros_like(self._places).at[self._places].set(jnp.arange(len(rows)), unique_indices=True)
        return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")

    def unpack(self, packed: Array) -> Array:
        return packed.at[self._places].get(unique_indices=True, mode="promise_in_bounds")

    def pack_ids(self, tokens: Int[Array, "batch length"]) -> Int[Array, " tokens"]:
        """With 0 for the padding, whatever it held."""
        packed = jnp.zeros(tokens.size, jnp.int32)
        places = jnp.where(self.real, jnp.cumsum(self.real).reshape(self.real.shape) - 1, self.real.size)
        return packed.at[places].set(tokens, mode="drop")


def integers(values: Any, name: str, axes: tuple[str, ...]) -> Int[Array, "..."]:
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


def numbers(values: ArrayLike, name: str) -> Array:
    try:
        array = jnp.asarray(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise Error(f"{name} must be an array of numbers or booleans: {error}") from None
    if jnp.iscomplexobj(array):
        raise Error(f"{name} must be real, not {array.dtype}")
    return array


def known(values: Any) -> np.ndarray | None:
    """The values on the host, or None if there are none yet, as under `jit`."""
    if values is None or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return None
    return np.asarray(values)


def is_tracing() -> bool:
    """Whether operations are being recorded for a program, as under `jit`, and not run one by one."""
    return isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number that is known outside jit, not {value!r}") from None


def check_range(values: Array | np.ndarray, name: str, low: int, high: int) -> None:
    """Refuses values outside low..high, where they are known: under `jit` they are not."""
    if (held := known(values)) is not None and (outside := held[(held < low) | (held > high)]).size:
        raise Error(f"{name} must lie between {low} and {high}, but one is {outside[0]}")
