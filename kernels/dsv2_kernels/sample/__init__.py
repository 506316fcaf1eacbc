"""Choosing the next token on the device, with settings that differ from row to row."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from dsv2_kernels.sample import xla
from dsv2_kernels.sample.reference import Signature, examples, reference
from dsv2_platforms import Candidate, Operation

OPERATION = Operation[Signature](
    "sample",
    reference=reference,
    examples=examples,
    signatures=(Signature(102400), Signature(49152), Signature(163840)),
    candidates=(Candidate("xla", xla.run),),
)


def sample(
    logits: Float32[Array, "B V"],
    temperature: Float32[Array, " B"],
    top_k: Int32[Array, " B"],
    top_p: Float32[Array, " B"],
    seeds: UInt32[Array, "B 2"],
    positions: Int32[Array, " B"],
) -> tuple[Int32[Array, " B"], Float32[Array, " B"]]:
    """One token for each row, and its log-probability under the unmodified logits.

    Temperature 0 takes the first of the largest logits. Otherwise the logits are divided by the temperature, cut to
    the `top_k` largest (0: no cut), then to the fewest whose share of what is left reaches `top_p` (1: no cut). Tokens
    that tie with the last one kept are kept too. The random draw depends on the row's seed and position alone.
    """
    return OPERATION(
        Signature(logits.shape[-1]),
        lax.stop_gradient(jnp.asarray(logits, jnp.float32)),
        jnp.asarray(temperature, jnp.float32),
        jnp.asarray(top_k, jnp.int32),
        jnp.asarray(top_p, jnp.float32),
        jnp.asarray(seeds, jnp.uint32),
        jnp.asarray(positions, jnp.int32),
    )
