"""The loading warpgroup: it draws work, decides every step, and feeds the other two through shared memory."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from dsv2_kernels.mla_prefill.mosaic_gpu import CHUNK, TILE
from dsv2_kernels.mla_prefill.mosaic_gpu.plan import Arrays, Buffers, Note, Plan, Ref


class Cursor(NamedTuple):
    """The next step's number, and where the last one's keys were: its values travel a step later."""

    step: Array
    row: Array
    head: Array


def load(plan: Plan, arrays: Arrays, buffers: Buffers, counter: Ref) -> None:
    def next_item(carry: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
        item, cursor = carry
        cursor = _load_item(plan, arrays, buffers, counter, item, cursor)
        # The interpreter has no atomics, so there the items are dealt out in turn.
        return plan.blocks + (item if plan.interpret else buffers.ticket[0]), cursor

    start = lax.axis_index("block"), Cursor(*[jnp.int32(0)] * 3)
    _, cursor = lax.while_loop(lambda carry: carry[0] < plan.tiles * plan.heads, next_item, start)

    stage = _claim(buffers.k_free, cursor.step)
    buffers.notes[stage, int(Note.ITEM)] = jnp.int32(-1)
    for _ in range(plan.signature.key_width // CHUNK):
        plgpu.barrier_arrive(buffers.k_full.at[stage])
    _load_values(plan, arrays, buffers, cursor)


def _load_item(plan: Plan, arrays: Arrays, buffers: Buffers, counter: Ref, item: Array, cursor: Cursor) -> Cursor:
    """Walks backwards through the sequences that share the tile, and through each one's keys. The walk always ends on
    the first sequence's first block, needed or not, so the last step is known without looking ahead."""
    block, width = plan.key_block, plan.signature.key_width
    tile_row, head = plan.place(item)
    first, last = (_find_sequence(arrays.spans.query_starts, tile_row + row) for row in (0, TILE - 1))

    pl.when(cursor.step > 0)(lambda: plgpu.barrier_wait(buffers.q_free))
    for chunk in range(width // CHUNK):
        source = arrays.q.at[pl.ds(tile_row, TILE), pl.ds(head * width + chunk * CHUNK, CHUNK)]
        plgpu.copy_gmem_to_smem(source, buffers.q.at[chunk], buffers.q_full)

    def load_sequence(back: Array, cursor: Cursor) -> Cursor:
        sequence = last - back
        query_start, query_len, key_start, key_len, offset = (field[sequence] for field in arrays.spans)
        if arrays.mask is not None:
            key_len = jnp.minimum(key_len, 32 * arrays.mask.words.shape[1])  # Never read past a mask that is too small.
        first_row = query_start - tile_row
        end_row = jnp.minimum(first_row + query_len, TILE)
        diagonal = offset + 1 - first_row
        seen_by_any = jnp.where(end_row > jnp.maximum(first_row, 0), jnp.clip(end_row - 1 + diagonal, 0, key_len), 0)
        seen_by_all = jnp.where((first_row <= 0) & (end_row == TILE), jnp.minimum(diagonal, key_len), 0)
        blocks = jnp.maximum(lax.div(seen_by_any + block - 1, block), (sequence == first).astype(jnp.int32))

        def load_block(back: Array, cursor: Cursor) -> Cursor:
            index = blocks - 1 - back
            key = index * block
            is_last = (sequence == first) & (index == 0)
            notes = {
                Note.ITEM: item,
                Note.IS_LAST: is_last,
                Note.IS_EDGE: key + block > seen_by_all,
                Note.FIRST_ROW: first_row,
                Note.END_ROW: end_row,
                Note.DIAGONAL: diagonal - key,
                Note.KEY_COUNT: key_len - key,
                Note.FIRST_KEY: key,
            }

            def load_step() -> Cursor:
                _load_keys(plan, arrays, buffers, Cursor(cursor.step, key_start + key, head), notes)
                if not plan.interpret:  # Here the atomic's latency falls in the wait for a free stage of values.
                    pl.when(is_last)(lambda: _draw_ticket(counter, buffers.ticket))
                _load_values(plan, arrays, buffers, cursor)
                return Cursor(cursor.step + 1, key_start + key, head)

            if arrays.mask is None:
                return load_step()
            return lax.cond(
                is_last | (arrays.mask.used[lax.div(tile_row, TILE), index] != 0), load_step, lambda: cursor
            )

        return lax.fori_loop(0, blocks, load_block, cursor)

    return lax.fori_loop(0, last - first + 1, load_sequence, cursor)


def _load_keys(plan: Plan, arrays: Arrays, buffers: Buffers, at: Cursor, notes: dict[Note, Array]) -> None:
    width = plan.signature.key_width
    tiled, untiled = buffers.k
    view = tiled if plan.interpret else untiled  # The interpreter keeps the two views apart.
    stage = _claim(buffers.k_free, at.step)
    for field, value in notes.items():
        buffers.notes[stage, int(field)] = value.astype(jnp.int32)
    for chunk in range(width // CHUNK):
        source = arrays.k.at[pl.ds(at.row, plan.key_block), pl.ds(at.head * width + chunk * CHUNK, CHUNK)]
        plgpu.copy_gmem_to_smem(source, view.at[stage, chunk], buffers.k_full.at[stage])


def _load_values(plan: Plan, arrays: Arrays, buffers: Buffers, at: Cursor) -> None:
    width = plan.signature.value_width
    tiled, untiled = buffers.v
    stage = _claim(buffers.v_free, at.step)
    for row in range(0, plan.key_block, CHUNK):
        for column in range(0, width, CHUNK):
            source = arrays.v.at[pl.ds(at.row + row, CHUNK), pl.ds(at.head * width + column, CHUNK)]
            if plan.interpret:
                target = tiled.at[stage, pl.ds(row, CHUNK), pl.ds(column, CHUNK)]
            else:
                target = untiled.at[stage, row // CHUNK, column // CHUNK]
            plgpu.copy_gmem_to_smem(source, target, buffers.v_full.at[stage])


def _claim(free: Ref, step: Array) -> Array:
    """The step's stage, once the step that last used it has let go."""
    pl.when(step >= 2)(lambda: plgpu.barrier_wait(free.at[step & 1]))
    return step & 1


def _find_sequence(query_starts: Ref, row: Array) -> Array:
    """The last sequence that starts at or before `row`, by bisection."""
    last = query_starts.shape[0] - 1

    def narrow(level: Array, found: Array) -> Array:
        probe = jnp.minimum(found + (1 << last.bit_length() - 1 >> level), last)
        return jnp.where(query_starts[probe] <= row, probe, found)

    return lax.fori_loop(0, last.bit_length(), narrow, jnp.int32(0)) if last else jnp.int32(0)


def _draw_ticket(counter: Ref, slot: Ref) -> None:
    """Adds one to the counter and puts its old value in `slot`, which Pallas's own atomics cannot."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: ir.Value, slot: ir.Value) -> None:
        # Predicated, because after a branch on the thread ptxas gives up its uniform registers, and spills.
        code = "{ .reg .b32 old; @$2 atom.relaxed.gpu.add.s32 old, [$0], 1; @$2 st.shared.b32 [$1], old; }"
        leader = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP)
        operands = [mgpu.utils.memref_ptr(counter), mgpu.utils.memref_ptr(slot), leader]
        mgpu.warpgroup_barrier()
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, "l,r,b", has_side_effects=True)
        mgpu.warpgroup_barrier()

    draw(counter, slot)
