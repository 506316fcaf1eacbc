"""Sampling without a sort: both cuts are thresholds on the logit, found digit by digit in its bit pattern.

A CPU skips the searches that no row asks for. An accelerator always runs them, four bits to a pass, because a branch
there would make the host wait for the device in every decode step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from dsv2_kernels.sample.noise import gumbel
from dsv2_kernels.sample.reference import Signature
from dsv2_platforms import Target


def _ordered_bits(x: Float32[Array, "B V"]) -> UInt32[Array, "B V"]:
    """Unsigned integers in the same order as the floats, with -0 equal to 0."""
    bits, sign = lax.bitcast_convert_type(x, jnp.uint32), np.uint32(1 << 31)
    return jnp.where(x < 0, ~bits, bits | sign)


def _threshold(
    keys: UInt32[Array, "B V"], weights: Float32[Array, "#B #V"], wanted: Float32[Array, " B"], on_cpu: bool
) -> UInt32[Array, " B"]:
    """The largest key such that the weights at or above it add up to `wanted`."""
    width = 1 if on_cpu else 4
    digits = jnp.arange(1, 1 << width, dtype=jnp.uint32)

    def next_digit(found: Array, shift: Array) -> tuple[Array, None]:
        trials = found[:, None] | (digits << shift)
        reached = jnp.where(keys[:, None] >= trials[..., None], weights[:, None], 0).sum(-1) >= wanted[:, None]
        return found | (reached.sum(-1, dtype=jnp.uint32) << shift), None

    shifts = jnp.asarray(range(32 - width, -1, -width), jnp.uint32)
    return lax.scan(next_digit, jnp.zeros_like(keys[:, 0]), shifts, unroll=not on_cpu)[0]


def run(
    target: Target,
    signature: Signature,
    logits: Float32[Array, "B V"],
    temperature: Float32[Array, " B"],
    top_k: Int32[Array, " B"],
    top_p: Float32[Array, " B"],
    seeds: UInt32[Array, "B 2"],
    positions: Int32[Array, " B"],
) -> tuple[Int32[Array, " B"], Float32[Array, " B"]]:
    on_cpu = target.device.platform == "cpu"
    random = temperature > 0

    def where_asked(asked: Bool[Array, " B"], compute: Callable[[], Array], otherwise: Array) -> Array:
        computed = lax.cond(asked.any(), compute, lambda: otherwise) if on_cpu else compute()
        return jnp.where(asked, computed, otherwise)

    def draw() -> Array:
        keys = _ordered_bits(logits)
        scaled = (logits - logits.max(-1, keepdims=True)) / jnp.where(random, temperature, 1)[:, None]
        kth = where_asked(
            random & (top_k > 0),
            lambda: _threshold(keys, jnp.ones((1, 1), jnp.float32), top_k.astype(jnp.float32), on_cpu),
            jnp.zeros_like(keys[:, 0]),
        )

        def nucleus() -> Array:
            mass = jnp.where(keys >= kth[:, None], jnp.exp(scaled), 0)
            return jnp.clip(_threshold(keys, mass, top_p * mass.sum(-1), on_cpu), kth, keys.max(-1))

        kept = keys >= where_asked(random & (top_p < 1), nucleus, kth)[:, None]
        noisy = jnp.where(kept, scaled + gumbel(seeds, positions, signature.vocab), -jnp.inf)
        # Fused into the argmax, the logarithms would not be vectorised on a CPU.
        return lax.argmax(lax.optimization_barrier(noisy), 1, jnp.int32)

    tokens = where_asked(random, draw, lax.argmax(logits, 1, jnp.int32))
    return tokens, jnp.take_along_axis(logits, tokens[:, None], -1)[:, 0] - jax.nn.logsumexp(logits, -1)
