"""How the cache stores a token's row, which is its latent followed by its rope key.

A plain row is those values in the model's dtype. An fp8 row is bytes, with latent = code * scale:

    | the latent's e4m3 codes | the rope key in the model's dtype | a float32 scale | zeros to a multiple of 16 bytes |

The scale is a power of two, so a row unpacks exactly in any dtype. e4m3 has an exponent of its own, and keeps its
precision down to 1/14,000 of the row's largest value, so one scale serves the whole latent.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt8

from dsv2_platforms import Error

CACHE_DTYPES = ("fp8",)
ROW_ALIGNMENT = 16  # Bytes, so that a kernel can copy any row in whole vectors.
LEAST_SCALE = 2.0**-60

type Stored = Shaped[Array, "... stored"]


def check_cache_dtype(cache_dtype: object) -> None:
    if cache_dtype is not None and not (isinstance(cache_dtype, str) and cache_dtype in CACHE_DTYPES):
        raise Error(f'cache_dtype must be "fp8", or None for the model\'s own dtype, not {cache_dtype!r}.')


def cache_dtype_of(pages: Stored) -> str | None:
    return "fp8" if pages.dtype == jnp.uint8 else None


def needs_plain_cache(cache_dtype: str | None) -> str | None:
    """The refusal of a candidate that cannot unpack rows."""
    return f"reads only a plain cache, not one in {cache_dtype}" if cache_dtype else None


@dataclass(frozen=True)
class CacheFormat:
    dtype: str
    """Of the rows that are packed and unpacked."""
    latent: int
    rope: int
    cache_dtype: str | None = None
    """One of `CACHE_DTYPES`, or None to store rows as they are."""

    def __post_init__(self) -> None:
        check_cache_dtype(self.cache_dtype)

    @property
    def stored_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.uint8 if self.cache_dtype else self.dtype)

    @property
    def stored_width(self) -> int:
        """The last axis of the pages."""
        if self.cache_dtype is None:
            return self.latent + self.rope
        return -(-(self._scale_offset + 4) // ROW_ALIGNMENT) * ROW_ALIGNMENT

    @property
    def row_bytes(self) -> int:
        return self.stored_width * self.stored_dtype.itemsize

    @property
    def _scale_offset(self) -> int:
        return self.latent + self.rope * jnp.dtype(self.dtype).itemsize

    def pack(self, rows: Float[Array, "... latent+rope"]) -> Stored:
        """A latent with a value that is not finite is all NaN when it is unpacked."""
        rows = rows.astype(self.dtype)
        return _pack_fp8(self, rows) if self.cache_dtype else rows

    def unpack(self, stored: Stored) -> Float[Array, "... latent+rope"]:
        if self.cache_dtype is None:
            return stored
        end = self._scale_offset
        codes, key, scale, _ = jnp.split(stored, [self.latent, end, end + 4], axis=-1)
        latent = codes.view(jnp.float8_e4m3fn).astype(jnp.float32) * _from_bytes(scale, "float32")
        return jnp.concatenate([latent.astype(self.dtype), _from_bytes(key, self.dtype)], axis=-1)

    def split(self, stored: Stored) -> tuple[Float[Array, "... latent"], Float[Array, "... rope"]]:
        """The latents and the rope keys, unpacked."""
        rows = self.unpack(stored)
        return rows[..., : self.latent], rows[..., self.latent :]

    def example(self, rows: np.ndarray) -> np.ndarray:
        """Stored rows for the gate, made on the host. Neighbouring fp8 rows get unlike scales."""
        if self.cache_dtype is None:
            return rows.astype(self.stored_dtype)
        latent, key = rows[..., : self.latent].astype(np.float32), rows[..., self.latent :].astype(self.dtype)
        scale = np.exp2(np.random.default_rng(0).integers(-5, 6, (*rows.shape[:-1], 1))).astype(np.float32)
        scale[np.isnan(latent[..., :1])] = np.nan
        parts = [(latent / scale).astype(jnp.float8_e4m3fn), key, scale]
        padding = np.zeros((*rows.shape[:-1], self.stored_width - self._scale_offset - 4), np.uint8)
        return np.concatenate([*(part.view(np.uint8) for part in parts), padding], axis=-1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pack_fp8(format: CacheFormat, rows: Array) -> UInt8[Array, "... bytes"]:
    latent, key = rows[..., : format.latent].astype(jnp.float32), rows[..., format.latent :]
    scale = _scale_for(latent)
    parts = [_to_bytes(part) for part in ((latent / scale).astype(jnp.float8_e4m3fn), key, scale)]
    padding = format.stored_width - sum(part.shape[-1] for part in parts)
    return jnp.concatenate([*parts, jnp.zeros_like(parts[0], shape=(*rows.shape[:-1], padding))], axis=-1)


@_pack_fp8.defjvp
def _no_derivative(*_: Any) -> NoReturn:
    raise Error("An fp8 cache holds bytes, through which no derivative passes. Differentiate with a plain cache.")


def _scale_for(latent: Float[Array, "... latent"]) -> Float[Array, "... 1"]:
    """The least power of two that brings every value within ±448, which is 1.75 * 2^8. NaN if there is none."""
    bits = jnp.abs(latent).view(jnp.int32).max(-1, keepdims=True)  # As integers, NaN is the largest on any backend.
    exponent = ((bits + 0x1FFFFF) >> 23) - 8  # A mantissa above 1.75 carries.
    scale = jnp.maximum((jnp.maximum(exponent, 0) << 23).view(jnp.float32), LEAST_SCALE)
    return jnp.where(bits < 0x7F800000, scale, jnp.nan)


def _to_bytes(values: Array) -> UInt8[Array, "... bytes"]:
    size = values.shape[-1] * values.dtype.itemsize
    return jax.lax.bitcast_convert_type(values, jnp.uint8).reshape(*values.shape[:-1], size)


def _from_bytes(stored: UInt8[Array, "... bytes"], dtype: str) -> Array:
    size = jnp.dtype(dtype).itemsize
    return jax.lax.bitcast_convert_type(stored.reshape(*stored.shape[:-1], stored.shape[-1] // size, size), dtype)
