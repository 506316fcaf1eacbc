"""What `mla_decode` computes, and the inputs on which a candidate must agree."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, Shaped

from dsv2_kernels.cache_format import CacheFormat, cache_dtype_of
from dsv2_platforms import Error


@dataclass(frozen=True)
class Signature:
    """Absorbed attention over a paged cache whose rows are `latent` values followed by `rope` values."""

    dtype: str
    heads: int
    latent: int
    rope: int
    page_size: int
    scale: float
    cache_dtype: str | None = None

    @property
    def width(self) -> int:
        return self.latent + self.rope

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat(self.dtype, self.latent, self.rope, self.cache_dtype)

    @classmethod
    def of(cls, q: Array, pages: Array, *, scale: float, latent: int) -> "Signature":
        """The signature of a call, or an `Error` if its queries and its cache do not belong together."""
        cache_dtype = cache_dtype_of(pages)
        if q.ndim != 3 or pages.ndim != 3 or (q.shape[2] != pages.shape[2] and not cache_dtype):
            raise Error(
                f"q must be [tokens, heads, width] and pages [pages, page_size, width], not {q.shape} and {pages.shape}"
            )
        if q.dtype != pages.dtype and not cache_dtype:
            raise Error(f"q is {q.dtype} but pages is {pages.dtype}")
        if not 0 < latent <= q.shape[2]:
            raise Error(f"latent is {latent}, but a cache row has {q.shape[2]} values")
        rope = q.shape[2] - latent
        signature = cls(q.dtype.name, q.shape[1], latent, rope, pages.shape[1], float(scale), cache_dtype)
        if pages.shape[2] != (width := signature.cache_format.stored_width):
            raise Error(f"an fp8 row of {latent}+{rope} values has {width} bytes, but pages has shape {pages.shape}")
        return signature


def attend(
    signature: Signature,
    q: Float[Array, "tokens heads width"],
    stored: Shaped[Array, "tokens keys stored"],
    seen: Bool[Array, "tokens keys"],
) -> Float[Array, "tokens heads latent"]:
    """Every head's key is a whole cache row, and its value is that row's latent part."""
    rows = signature.cache_format.unpack(stored)
    rows = jnp.where(seen[..., None], rows, 0).astype(jnp.float32)  # Unseen rows may be NaN, and 0 * NaN is NaN.
    scores = signature.scale * jnp.einsum("thw,tkw->thk", q.astype(jnp.float32), rows, precision="highest")
    weights = jax.nn.softmax(scores, where=seen[:, None])
    return jnp.einsum("thk,tkc->thc", weights, rows[..., : signature.latent], precision="highest").astype(q.dtype)


def reference(
    signature: Signature,
    q: Float[Array, "batch heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    page_table: Int[Array, "batch table"],
    lengths: Int[Array, " batch"],
) -> Float[Array, "batch heads latent"]:
    rows = pages[page_table].reshape(len(q), -1, pages.shape[2])
    return attend(signature, q, rows, jnp.arange(rows.shape[1]) < lengths[:, None])


def random_queries(signature: Signature, tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Queries whose scores against standard normal rows have deviation 2, so that a few rows dominate."""
    deviation = 2 / (signature.scale * signature.width**0.5)
    q = rng.standard_normal((tokens, signature.heads, signature.width), np.float32) * np.float32(deviation)
    return q.astype(jnp.dtype(signature.dtype))


def _example(signature: Signature, rng: np.random.Generator, longest: int, *lengths: int) -> tuple[np.ndarray, ...]:
    """Scattered pages, with NaN in the rows that were never written. All lengths add up to at most twice `longest`."""
    size = signature.page_size
    table_width = -(-longest // size)
    pages = np.full((2 * table_width + len(lengths) + 1, size, signature.width), np.nan, np.float32)
    unused, *free = rng.permutation(len(pages))
    table = np.full((len(lengths), table_width), unused, np.int32)
    for sequence, length in enumerate(lengths):
        for entry, start in enumerate(range(0, length, size)):
            table[sequence, entry] = page = free.pop()
            rows = min(size, length - start)
            pages[page, :rows] = rng.standard_normal((rows, signature.width), np.float32)
    q = random_queries(signature, len(lengths), rng)
    return q, signature.cache_format.example(pages), table, np.array(lengths, np.int32)


def examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Empty sequences, lengths around a tile's edge and one long enough to be split."""
    example = partial(_example, signature, np.random.default_rng(0), 700)
    return [example(1, 63, 0, 64, 65), example(700, 0, 129, 300, 17), example(0, 0, 0, 0, 0)]


def cuda_examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Also one sequence that some or most SMs share, and more sequences than a warp looks through at a time."""
    example = partial(_example, signature, np.random.default_rng(1))
    many = example(256, *(sequence * 5 % 13 for sequence in range(69)), 65)
    shared = [example(4500, 1100), example(4500, 4500)]
    # On 132 SMs these reach the merge's other numbers of loads, and its second pass.
    merged = [example(8400, 2000), example(8400, 8400), example(4000, 400, 4000)]
    return [*examples(signature), *shared, *merged, many]
