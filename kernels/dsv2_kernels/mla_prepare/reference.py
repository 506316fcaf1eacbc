"""What `mla_prepare` computes, and the small inputs on which its candidates are tried."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from dsv2_kernels.cache_format import CacheFormat
from dsv2_kernels.formulas import rms_norm, rope, write_rows
from dsv2_kernels.mla_absorb.reference import LATENT_EPS
from dsv2_platforms.compare import compare_by_dtype, mismatch

type Prepared = tuple[
    Float[Array, "tokens heads nope+rope"],
    Float[Array, "tokens latent"],
    Float[Array, "tokens rope"],
    Shaped[Array, "pages page_size stored"],
]


@dataclass(frozen=True)
class Signature:
    dtype: str
    nope: int
    rope: int
    latent: int
    eps: float = LATENT_EPS
    cache_dtype: str | None = None

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat(self.dtype, self.latent, self.rope, self.cache_dtype)


def as_stored(format: CacheFormat, rows: Float[Array, "tokens row"]) -> Shaped[Array, "tokens stored"]:
    """Packed rows that may be unpacked in the same program. On a GPU, XLA would otherwise skip the rounding to fp8."""
    stored = format.pack(rows)
    return jax.lax.optimization_barrier(stored) if format.cache_dtype else stored


def reference(
    signature: Signature,
    q: Float[Array, "tokens heads nope+rope"],
    kv: Float[Array, "tokens row"],
    norm: Float[Array, " latent"],
    cos: Float[Array, "tokens pairs"],
    sin: Float[Array, "tokens pairs"],
    pages: Shaped[Array, "pages page_size stored"],
    slots: Int[Array, " tokens"],
) -> Prepared:
    nope, latent, format = signature.nope, signature.latent, signature.cache_format
    rows = jnp.concatenate([rms_norm(kv[:, :latent], norm, signature.eps), rope(kv[:, latent:], cos, sin)], axis=-1)
    stored = as_stored(format, rows)
    q = jnp.concatenate([q[..., :nope], rope(q[..., nope:], cos, sin)], axis=-1)
    return q, *format.split(stored), write_rows(pages, slots, stored)


def compare(signature: Signature, arrays: tuple[Any, ...], got: Prepared, want: Prepared) -> str | None:
    if signature.cache_dtype is None:
        reason = compare_by_dtype(signature, arrays, got[:3], want[:3])
    elif fault := mismatch(got[1], want[1], 2**-3, norm=2**-5):  # A value that is nearly a tie may round either way.
        reason = f"output 1 {fault}"
    else:
        reason = compare_by_dtype(signature, arrays, (got[0], want[1], got[2]), want[:3])
    if reason is None and (fault := _fault_in_pages(signature.cache_format, arrays[-2], arrays[-1], got)):
        return f"output 3 {fault}"
    return reason


def _fault_in_pages(format: CacheFormat, pages: Any, slots: Any, got: Prepared) -> str | None:
    """They must hold exactly the rows that came back, and be unchanged elsewhere."""
    _, latents, keys, new_pages = got
    if (new_pages.shape, new_pages.dtype) != (pages.shape, pages.dtype):
        return mismatch(new_pages, pages, 0)
    rows, written = np.array(format.unpack(pages)), slots >= 0
    rows[np.divmod(slots[written], pages.shape[1])] = np.hstack([latents, keys])[written]
    return mismatch(format.unpack(new_pages), rows, 0)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    tokens, heads, latent, row = 75, 3, signature.latent, signature.latent + signature.rope

    def normal(scale: float, *shape: int) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(signature.dtype)

    q, kv = normal(1, tokens, heads, signature.nope + signature.rope), normal(2, tokens, row)
    kv[0] = normal(signature.eps**0.5, row)  # So small that the epsilon matters.
    if signature.cache_dtype:  # A scale must be that of the whole row, wherever its largest value lies.
        kv[np.arange(2, tokens, 2), rng.integers(latent, size=tokens // 2)] = -40
    norm = rng.uniform(0.5, 1.5, latent).astype(signature.dtype)
    angles = rng.uniform(0, 7, (tokens, signature.rope // 2)).astype(np.float32)
    pages = signature.cache_format.example(normal(1, tokens // 4 + 1, 4, row))
    slots = rng.permutation(len(pages) * 4)[:tokens].astype(np.int32)
    slots[1::4] = -1
    return [(q, kv, norm, np.cos(angles), np.sin(angles), pages, slots)]
