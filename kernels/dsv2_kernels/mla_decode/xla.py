"""Portable decode attention: an online softmax over blocks of pages, which stops at the longest sequence."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from dsv2_kernels.formulas import contract
from dsv2_kernels.mla_decode.reference import Signature
from dsv2_platforms import Candidate, Target
from dsv2_platforms.reversible import with_backward

# Rows gathered at a time, for the whole batch. An accelerator pays for each turn of the loop, a CPU for each spare row.
CPU_ROWS, ACCELERATOR_ROWS = 256, 32768
LONGEST_BLOCK = 2048

type State = tuple[Array, Array, Array]


def run(
    target: Target,
    signature: Signature,
    q: Float[Array, "batch heads width"],
    pages: Shaped[Array, "pages page_size stored"],
    page_table: Int[Array, "batch table"],
    lengths: Int[Array, " batch"],
) -> Float[Array, "batch heads latent"]:
    batch, table_width = page_table.shape
    budget = CPU_ROWS if target.device.platform == "cpu" else ACCELERATOR_ROWS
    block_pages = min(max(min(budget // batch, LONGEST_BLOCK) // signature.page_size, 1), table_width)
    attend = partial(_attend, signature, block_pages)

    def backward(arguments: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
        q, pages, page_table, lengths = arguments
        _, pull = jax.vjp(lambda q, pages: attend(q, pages, page_table, lengths, reversible=True), q, pages)
        return *pull(cotangent), None, None

    return with_backward(attend, backward)(
        q, pages, page_table, jnp.minimum(lengths, table_width * signature.page_size)
    )


def _attend(
    signature: Signature,
    block_pages: int,
    q: Array,
    pages: Array,
    page_table: Array,
    lengths: Array,
    reversible: bool = False,
) -> Array:
    """JAX reverses only a loop of known length, so a `reversible` one goes through the whole table."""
    (batch, table_width), block_rows = page_table.shape, block_pages * signature.page_size

    def add_block(block: Array, state: State) -> State:
        peak, total, out = state
        ids = jnp.take(page_table, block * block_pages + jnp.arange(block_pages), axis=1, mode="clip")
        seen = block * block_rows + jnp.arange(block_rows) < lengths[:, None]
        rows = signature.cache_format.unpack(pages[ids].reshape(batch, block_rows, -1))
        rows = jnp.where(seen[..., None], rows, 0)
        scores = contract("bhw,bkw->bhk", q, rows, jnp.float32)
        scores = jnp.where(seen[:, None], signature.scale * scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        values = contract("bhk,bkc->bhc", weights.astype(q.dtype), rows[..., : signature.latent], jnp.float32)
        return new_peak, decay * total + weights.sum(-1, keepdims=True), decay * out + values

    # The peak starts finite so that a sequence with no row never computes inf - inf.
    zeros = jnp.zeros_like(q[..., : signature.latent], jnp.float32)
    start = (zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1], zeros)
    if reversible:
        _, total, out = lax.fori_loop(0, -(-table_width // block_pages), jax.checkpoint(add_block), start)
    else:
        _, total, out = lax.fori_loop(0, -(-lengths.max() // block_rows), add_block, start)
    return (out / jnp.where(total > 0, total, 1)).astype(q.dtype)


XLA = Candidate[Signature]("xla", run)
