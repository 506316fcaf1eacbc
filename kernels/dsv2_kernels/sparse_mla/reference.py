"""What `sparse_mla` computes, and the inputs on which a candidate must agree."""

import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.mla_decode.reference import Signature, attend, random_queries


def reference(
    signature: Signature,
    q: Float[Array, "tokens heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    slots: Int[Array, "tokens k"],
) -> Float[Array, "tokens heads latent"]:
    rows = pages[slots // signature.page_size, slots % signature.page_size]
    return attend(signature, q, rows, slots >= 0)


def examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Queries with every slot, none, one, holes, and whole tiles of -1 at either end; unchosen rows are NaN."""
    rng = np.random.default_rng(0)
    k, page_count = 330, -(-1024 // signature.page_size)
    position = np.arange(k)

    def example(*used: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = np.full((page_count * signature.page_size, signature.width), np.nan, np.float32)
        # The first and the last row stay NaN: they are what a clamped or a wrapped -1 would read.
        slots = np.array([np.where(use, 1 + rng.permutation(len(rows) - 2)[:k], -1) for use in used], np.int32)
        chosen = np.unique(slots[slots >= 0])
        rows[chosen] = rng.standard_normal((len(chosen), signature.width), np.float32)
        q = random_queries(signature, len(used), rng)
        return q, signature.cache_format.example(rows.reshape(page_count, signature.page_size, -1)), slots

    return [
        example(position >= 0, position < 0, position < 1, rng.random(k) < 0.5, position < 65),
        example(position == k - 1, position >= 200, position // 64 % 2 == 1, position < 128, rng.random(k) < 0.02),
    ]


def cuda_examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Also a lone query, and so many that few SMs take them whole and in turn, where they would share fewer."""
    shared = examples(signature)
    q, pages, slots = shared[0]
    rows = np.arange(35) % len(q)
    return [
        *shared,
        (q[:1], pages, slots[:1]),
        (random_queries(signature, len(rows), np.random.default_rng(1)), pages, slots[rows]),
    ]
