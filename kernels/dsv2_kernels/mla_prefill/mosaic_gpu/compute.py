"""The two computing warpgroups. Each holds 64 rows of a tile and does whatever the loader's notes say.

A step starts two products, this step's scores and the last step's weighted values, and takes the softmax of the first
while the second runs. That lag crosses from one tile into the next, so a tile's output is written during the first
step of its successor and the tensor cores never drain. The warpgroups take turns to start their products, which puts
one's softmax under the other's matrix work.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from dsv2_kernels.mla_prefill.merge import quantise_output
from dsv2_kernels.mla_prefill.mosaic_gpu import CHUNK, ROWS
from dsv2_kernels.mla_prefill.mosaic_gpu.plan import Arrays, Buffers, Note, Plan, Ref
from dsv2_kernels.mla_prefill.mosaic_gpu.thread_mask import apply_words, load_words

LAYOUT = plgpu.Layout.WGMMA
NO_PEAK = -1e30  # Finite, so that a row with no key yet never computes inf - inf.


class Softmax(NamedTuple):
    peak: Array  # [ROWS], of the unscaled scores.
    totals: Array  # [ROWS, 8]: threads keep their own partial sums until the tile ends.


class State(NamedTuple):
    step: Array
    item: Array  # Of this step, whose keys have arrived.
    last_item: Array  # Of the step before, to which the rest belongs.
    last_ended: Array  # Whether that step was its item's last.
    softmax: Softmax
    weights: Array  # Not yet multiplied by their values.
    out: Array  # Everything before those weights, already scaled to their peak.


def compute(plan: Plan, arrays: Arrays, buffers: Buffers, group: Array) -> None:
    def attend_item(state: State) -> State:
        plgpu.barrier_wait(buffers.q_full)
        queries = [buffers.q.at[chunk, pl.ds(group * ROWS, ROWS)] for chunk in range(buffers.q.shape[0])]
        if plan.queries_in_registers:
            queries = [plgpu.load(chunk, layout=LAYOUT) for chunk in queries]
            plgpu.barrier_arrive(buffers.q_free)
        step = functools.partial(_step, plan, arrays, buffers, group, queries)
        return lax.while_loop(lambda state: ~state.last_ended, step, step(state, is_first=True))

    zero = jnp.int32(0)
    plgpu.barrier_arrive(buffers.turn.at[0], predicate=group == 1)
    weights, out = _zeros(plan.key_block, plan.signature.dtype), _zeros(plan.signature.value_width)
    state = State(zero, _await_keys(buffers, zero), zero, zero == 0, _empty_softmax(), weights, out)
    state = lax.while_loop(lambda state: state.item >= 0, attend_item, state)

    out = pl.run_state(lambda out: _start_values(buffers, state, out))(plgpu.ACC.init(state.out))
    _write(plan, arrays, buffers, group, state, out)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _step(
    plan: Plan, arrays: Arrays, buffers: Buffers, group: Array, queries: list[Ref], state: State, is_first: bool = False
) -> State:
    stage = state.step & 1
    keys, _ = buffers.k
    notes = buffers.notes.at[stage]
    is_last, is_edge = notes[int(Note.IS_LAST)] != 0, notes[int(Note.IS_EDGE)] != 0
    softmax = _empty_softmax() if is_first else state.softmax
    if arrays.mask is not None:
        first_key = notes[int(Note.FIRST_KEY)]
        words = load_words(arrays.mask.words, pl.ds(plan.place(state.item)[0] + group * ROWS, ROWS), first_key)

    def overlap(scores_acc: Ref, out_acc: Ref, *results: Ref) -> None:
        _start_values(buffers, state, out_acc)
        plgpu.barrier_arrive(buffers.turn.at[1 - group])
        scores = lax.optimization_barrier(plgpu.wgmma_accumulator_load(scores_acc, wait_n=1))
        scores = lax.cond(is_edge, lambda: _trim(scores, notes, group), lambda: scores)
        plgpu.barrier_arrive(buffers.k_free.at[stage])
        if not plan.queries_in_registers:
            plgpu.barrier_arrive(buffers.q_free, predicate=is_last)
        if arrays.mask is not None:
            scores = apply_words(scores, words, first_key)
        values = _advance_softmax(softmax, scores, plan.signature.scale)
        # Waiting for the next keys here keeps ptxas from moving the wait for `out_acc` in front of the softmax.
        for ref, value in zip(results, (*values, _await_keys(buffers, state.step + 1)), strict=True):
            ref[...] = value

    def multiply(scores_acc: Ref) -> tuple[Array, ...]:
        for chunk, query in enumerate(queries):
            plgpu.wgmma(scores_acc, query, keys.at[stage, chunk].T)
        results = _zeros(plan.key_block), softmax.peak, *softmax, state.item  # Only their types matter.
        return pl.run_state(lambda refs: overlap(scores_acc, *refs))((plgpu.ACC.init(state.out), *results))

    plgpu.barrier_wait(buffers.turn.at[group])
    out, weights, decay, peak, totals, next_item = pl.run_scoped(multiply, plgpu.ACC((ROWS, plan.key_block)))
    out = lax.optimization_barrier(out)
    plgpu.barrier_arrive(buffers.v_free.at[stage])
    weights = weights.astype(plan.signature.dtype)
    if is_first:
        pl.when(state.step > 0)(lambda: _write(plan, arrays, buffers, group, state, out))
    out = _zeros(out.shape[1]) if is_first else out * _spread(decay, out.shape[1])
    return State(state.step + 1, next_item, state.item, is_last, Softmax(peak, totals), weights, out)


def _await_keys(buffers: Buffers, step: Array) -> Array:
    plgpu.barrier_wait(buffers.k_full.at[step & 1])
    return buffers.notes[step & 1, int(Note.ITEM)]


def _start_values(buffers: Buffers, state: State, out_acc: Ref) -> None:
    values, _ = buffers.v
    plgpu.barrier_wait(buffers.v_full.at[state.step & 1])
    plgpu.wgmma(out_acc, state.weights, values.at[state.step & 1])


def _trim(scores: Array, notes: Ref, group: Array) -> Array:
    """Hides keys from rows of other sequences, above the diagonal and past the span's end."""
    first_row, end_row, diagonal, key_count = (
        notes[int(field)] for field in (Note.FIRST_ROW, Note.END_ROW, Note.DIAGONAL, Note.KEY_COUNT)
    )
    row, column = (plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), axis, layout=LAYOUT) for axis in (0, 1))
    row += group * ROWS
    room = jnp.where((row >= first_row) & (row < end_row), jnp.minimum(row + diagonal, key_count), 0) - column
    return jnp.concatenate([jnp.where(room > 8 * i, part, -jnp.inf) for i, part in enumerate(_eights(scores))], 1)


def _advance_softmax(old: Softmax, scores: Array, scale: float) -> tuple[Array, Array, Array, Array]:
    """The step's weights, the factor by which earlier ones shrink, and the new peak and totals."""
    scale *= math.log2(math.e)
    peak = jnp.maximum(old.peak, scores.max(1))
    decay = jnp.exp2((old.peak - peak) * scale)
    weights = jnp.exp2(scores * scale - _spread(peak * scale, scores.shape[1]))
    totals = functools.reduce(jnp.add, _eights(weights), old.totals * _spread(decay, 8))
    return weights, decay, peak, lax.optimization_barrier(totals)


def _write(plan: Plan, arrays: Arrays, buffers: Buffers, group: Array, state: State, out: Array) -> None:
    signature, width = plan.signature, plan.signature.value_width
    tile_row, head = plan.place(state.last_item)
    rows = pl.ds(tile_row + group * ROWS, ROWS)
    total = state.softmax.totals.sum(1)
    out = (out * _spread(1 / jnp.maximum(total, 1e-30), width)).astype(signature.dtype)
    if signature.output_scale is not None:
        out = quantise_output(out, signature.output_scale)
    for column in range(0, width, CHUNK):  # Shared memory has room for only one chunk.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        buffers.out[group] = out[:, column : column + CHUNK]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffers.out.at[group], arrays.out.at[rows, pl.ds(head * width + column, CHUNK)])
    if not signature.lone:
        # This code is compiled twice, and the draw decides which copy writes a tile. Given a sum of two products, each
        # copy fuses a different one, and the last bit changes from run to run.
        excess = jnp.log2(total) * (math.log(2) / signature.scale)
        arrays.lse[head, rows] = (state.softmax.peak + excess) * signature.scale


def _empty_softmax() -> Softmax:
    return Softmax(plgpu.layout_cast(jnp.full(ROWS, NO_PEAK, jnp.float32), LAYOUT.reduce(1)), _zeros(8))


def _zeros(columns: int, dtype: DTypeLike = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), dtype), LAYOUT)


def _spread(per_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (ROWS, columns), (0,)), LAYOUT)


def _eights(x: Array) -> list[Array]:
    return [x[:, column : column + 8] for column in range(0, x.shape[1], 8)]
