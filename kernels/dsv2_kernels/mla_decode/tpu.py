"""Paged absorbed attention on a TPU: one grid step for each sequence, 512 cache rows to a turn of its loop.

The cache stays in HBM. A turn's pages are copied side by side into one of two buffers while the other is multiplied,
and each row is read once, for all heads, as both key and value. Only the current row of the page table is in scalar
memory, which could not hold the table of a large batch.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int32

from dsv2_kernels.cache_format import needs_plain_cache
from dsv2_kernels.mla_decode.reference import Signature
from dsv2_platforms import Candidate, Requires, Target
from dsv2_platforms.meshes import UNVARYING

_ROWS = 512

type Ref = Any
type Softmax = tuple[Array, Array, Array]


def _kernel(
    signature: Signature, lengths: Ref, table: Ref, q: Ref, pages: Ref, out: Ref, buffers: Ref, arrived: Ref
) -> None:
    length, size = lengths[pl.program_id(0)], signature.page_size
    turn_pages = _ROWS // size

    def for_each_copy(turn: Array | int, act: Any) -> None:
        @pl.loop(0, jnp.clip(pl.cdiv(length, size) - turn * turn_pages, 0, turn_pages))
        def _(i: Array) -> None:
            page = table[0, turn * turn_pages + i]
            act(pltpu.make_async_copy(pages.at[page], buffers.at[turn & 1, i], arrived.at[turn & 1]))

    def attend(turn: Array, state: Softmax) -> Softmax:
        sums, total, old_peak = state
        for_each_copy(turn + 1, lambda copy: copy.start())
        for_each_copy(turn, lambda copy: copy.wait())
        count = length - turn * _ROWS
        rows = buffers[turn & 1].reshape(_ROWS, signature.width)
        rows = jnp.where(lax.broadcasted_iota(jnp.int32, rows.shape, 0) < count, rows, 0)  # The rest may be NaN.

        scores = signature.scale * jnp.einsum("hw,rw->hr", q[...], rows, preferred_element_type=jnp.float32)
        scores = jnp.where(lax.broadcasted_iota(jnp.int32, scores.shape, 1) < count, scores, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        values = jnp.dot(weights.astype(rows.dtype), rows[:, : signature.latent], preferred_element_type=jnp.float32)
        return decay * sums + values, decay * total + weights.sum(-1, keepdims=True), peak

    for_each_copy(0, lambda copy: copy.start())
    zeros = jnp.zeros((signature.heads, 1), jnp.float32)
    nothing = jnp.zeros(out.shape, jnp.float32), zeros, zeros - jnp.inf
    sums, total, _ = lax.fori_loop(0, pl.cdiv(length, _ROWS), attend, nothing)
    out[...] = (sums / jnp.where(total == 0, 1, total)).astype(out.dtype)


def _run(
    target: Target,
    signature: Signature,
    q: Float[Array, "batch heads width"],
    pages: Float[Array, "pages page_size width"],
    page_table: Int32[Array, "batch table"],
    lengths: Int32[Array, " batch"],
) -> Float[Array, "batch heads latent"]:
    def by_sequence(*shape: int, memory_space: Any = None) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda sequence, lengths: (sequence, 0, 0), memory_space=memory_space)

    return pl.pallas_call(
        partial(_kernel, signature),
        out_shape=jax.ShapeDtypeStruct(
            (len(q), signature.heads, signature.latent), q.dtype, manual_axis_type=UNVARYING
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(q),),
            in_specs=[
                by_sequence(1, page_table.shape[1], memory_space=pltpu.SMEM),
                by_sequence(signature.heads, signature.width),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=by_sequence(signature.heads, signature.latent),
            scratch_shapes=[
                pltpu.VMEM((2, _ROWS // signature.page_size, *pages.shape[1:]), pages.dtype),
                pltpu.SemaphoreType.DMA((2,)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=pltpu.InterpretParams() if target.interpret else False,
        name="mla_decode",
    )(jnp.minimum(lengths, page_table.shape[1] * signature.page_size), page_table[:, None], q, pages)


def _accepts(signature: Signature) -> str | None:
    if reason := needs_plain_cache(signature.cache_dtype):
        return f"it {reason}"
    if signature.dtype != "bfloat16":
        return f"it needs bfloat16, not {signature.dtype}"
    if signature.page_size % 16 or _ROWS % signature.page_size:
        return f"it needs a page size that is a power of two from 16 to {_ROWS}, not {signature.page_size}"
    if signature.latent % 64 or signature.rope % 64 or signature.width > 1024:
        return f"it needs widths in multiples of 64, 1024 in all at most, not {signature.latent} and {signature.rope}"
    if signature.heads > 256:
        return f"it needs at most 256 heads, not {signature.heads}"
    return None


PALLAS_TPU = Candidate("pallas_tpu", _run, Requires(platforms=("tpu",), min_tpu=5), _accepts)
