"""Sampling as its definition reads: sort, cut by top-k, cut by top-p, draw."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from dsv2_kernels.sample.noise import gumbel


@dataclass(frozen=True)
class Signature:
    vocab: int


def reference(
    signature: Signature,
    logits: Float32[Array, "B V"],
    temperature: Float32[Array, " B"],
    top_k: Int32[Array, " B"],
    top_p: Float32[Array, " B"],
    seeds: UInt32[Array, "B 2"],
    positions: Int32[Array, " B"],
) -> tuple[Int32[Array, " B"], Float32[Array, " B"]]:
    rows, vocab = jnp.arange(len(logits)), signature.vocab
    best = logits.max(-1, keepdims=True)
    heat = jnp.where(temperature > 0, temperature, 1)[:, None]

    ranked = jnp.sort(logits, descending=True, stable=False)
    kth = ranked[rows, jnp.where(top_k > 0, jnp.minimum(top_k, vocab), vocab) - 1]
    in_top_k = ranked >= kth[:, None]
    mass = jax.nn.softmax((ranked - best) / heat, where=in_top_k)
    in_top_p = (mass.cumsum(-1) - mass < top_p[:, None]) | (top_p[:, None] >= 1)
    least = jnp.where(in_top_k & in_top_p, ranked, best).min(-1, keepdims=True)

    noisy = jnp.where(logits >= least, (logits - best) / heat + gumbel(seeds, positions, vocab), -jnp.inf)
    tokens = jnp.where(temperature > 0, noisy.argmax(-1), logits.argmax(-1)).astype(jnp.int32)
    return tokens, jax.nn.log_softmax(logits)[rows, tokens]


def examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Every kind of setting, on spread logits, on heavily tied ones, and on ones that are mostly banned."""
    rng = np.random.default_rng(0)
    vocab = signature.vocab
    temperature, top_k, top_p = zip(
        (0.0, 0, 1.0),
        (0.0, 5, 0.5),
        (1.0, 0, 1.0),
        (5.0, 3, 1.0),
        (3.0, vocab // 3, 1.0),
        (0.3, 0, 0.95),
        (2.0, 0, 0.3),
        (4.0, 40, 0.4),
        (1.0, vocab + 1, 1e-6),
        strict=True,
    )
    rows = len(temperature)
    settings = np.array(temperature, np.float32), np.array(top_k, np.int32), np.array(top_p, np.float32)
    spread = 3 * rng.standard_normal((rows, vocab), np.float32)
    spread[0, -1] = spread[1, 0] = 20
    banned = np.where(np.arange(vocab) % 7 == (vocab - 1) % 7, spread - 30, -np.inf).astype(np.float32)
    return [
        (logits, *settings, rng.integers(0, 2**32, (rows, 2), np.uint32), rng.integers(0, 2**17, rows, np.int32))
        for logits in (spread, np.round(spread[::-1] / 4), banned)
    ]
