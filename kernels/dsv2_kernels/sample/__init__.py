"""Choosing the next token on the device, with settings that differ from row to row."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int32, UInt32

from dsv2_kernels.sample import xla
from dsv2_kernels.sample.cuda import CUDA
from dsv2_kernels.sample.reference import Signature, examples, reference
from dsv2_platforms import Candidate, Error, Operation

OPERATION = Operation[Signature](
    "sample",
    reference=reference,
    examples=examples,
    signatures=(Signature(102400), Signature(49152), Signature(163840)),
    candidates=(CUDA, Candidate("xla", xla.run)),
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

    The logits are divided by the temperature, cut to the `top_k` largest, then to the fewest whose share of what is
    left reaches `top_p`. Tokens that tie with the last one kept are kept too.

    Args:
        logits: [batch, vocab], read as float32.
        temperature: [batch]. 0 takes the first of the largest logits.
        top_k: [batch]. 0 makes no cut.
        top_p: [batch]. 1 makes no cut.
        seeds: uint32 [batch, 2], the two halves of each row's 64-bit seed.
        positions: [batch], which of its seed's draws a row takes. The draw depends on these two alone.

    Returns:
        The tokens, int32 [batch], and their log-probabilities, float32 [batch].
    """
    if logits.ndim != 2 or not logits.size:
        raise Error(f"logits must be a non-empty [batch, vocab], not {list(logits.shape)}")
    batch, vocab = logits.shape

    def per_row(name: str, values: Array, dtype: DTypeLike, *more: int) -> Array:
        if (values := jnp.asarray(values, dtype)).shape != (batch, *more):
            raise Error(f"{name} must have shape {[batch, *more]} for {batch} rows of logits, not {list(values.shape)}")
        return values

    return OPERATION(
        Signature(vocab),
        lax.stop_gradient(jnp.asarray(logits, jnp.float32)),
        per_row("temperature", temperature, jnp.float32),
        per_row("top_k", top_k, jnp.int32),
        per_row("top_p", top_p, jnp.float32),
        per_row("seeds", seeds, jnp.uint32, 2),
        per_row("positions", positions, jnp.int32),
    )
