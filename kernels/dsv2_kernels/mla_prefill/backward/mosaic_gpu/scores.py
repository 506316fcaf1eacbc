"""The kernel that holds keys and walks over queries, for the gradients of the values and of the scores.

Everything is transposed, so that keys are wgmma's rows. A computing warpgroup holds 64 keys, and for each 64 queries:

    weights = exp(scale · k qᵀ − lse)      d_v += weights d_out      d_scores = weights · (v d_outᵀ − baseline)

Two warpgroups take turns to start their products, which puts one's exponentials under the other's matrix work.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from dsv2_kernels.blocked_matmul import BLOCK, Ref, kernel, run_of, split_roles, swizzled
from dsv2_kernels.mla_prefill.backward.reference import Signature
from dsv2_platforms.meshes import UNVARYING

LAYOUT = plgpu.Layout.WGMMA


class Arrays(NamedTuple):
    """In global memory, in whole tiles of rows. Heads lie side by side in each row."""

    q: Ref
    k: Ref
    v: Ref
    d_out: Ref
    lse: Ref  # [heads, queries], to the base 2.
    baseline: Ref  # Likewise.
    seen: Ref  # A `Visibility`.
    first_head: Ref  # [1]


@dataclass(frozen=True)
class Plan:
    signature: Signature
    heads: int  # In one launch.
    interpret: bool

    @property
    def groups(self) -> int:
        """The computing warpgroups: two if shared memory holds their keys and values, and two stages."""
        return 2 if self.signature.key_width + self.signature.value_width <= 384 else 1

    @property
    def stages(self) -> int:
        block_bytes = 2 * BLOCK * (self.signature.key_width + self.signature.value_width)
        return min((227 - 8 * self.groups - 8) * 1024 // block_bytes - self.groups, 4)

    @property
    def keys_in_registers(self) -> bool:
        """That spares shared memory's bandwidth. Wider values leave no room. With narrower ones, both products from
        registers have one shape, and ptxas 13.0 and 13.5 then put the weights where the keys still are."""
        return self.signature.key_width <= 192 and self.signature.value_width == 128


class _Buffers(NamedTuple):
    k: Ref
    v: Ref
    outgoing: Ref  # A block of the scores' gradient.
    keys_full: Ref
    turn: Ref
    # The ring of stages.
    q: Ref
    d_out: Ref
    lse: Ref
    baseline: Ref
    bits: Ref
    full: Ref
    free: Ref


class _Place(NamedTuple):
    """A thread block's work."""

    own_head: Array  # Among the launch's.
    head: Array
    key_block: Array  # The first.
    key_tile: Array
    steps: Array

    def query_block(self, arrays: Arrays, step: Array) -> Array:
        return 2 * arrays.seen.of_keys.tiles[self.key_tile, step >> 1] + (step & 1)


def score_gradients(plan: Plan, arrays: Arrays, d_v: Ref) -> Array:
    """Writes the launch's heads of `d_v`, and gives [heads, key blocks, query blocks, BLOCK keys, BLOCK queries].

    That lacks the factor `scale`, and the tiles in which no query sees a key are not written.
    """
    signature, groups, stages = plan.signature, plan.groups, plan.stages
    key_blocks, matrices = len(arrays.k) // BLOCK, partial(swizzled, signature.dtype)
    buffers = _Buffers(
        k=matrices(groups, BLOCK, signature.key_width),
        v=matrices(groups, BLOCK, signature.value_width),
        outgoing=matrices(groups, BLOCK, BLOCK),
        keys_full=plgpu.Barrier(num_arrivals=2 * groups),
        q=matrices(stages, BLOCK, signature.key_width),
        d_out=matrices(stages, BLOCK, signature.value_width),
        lse=plgpu.SMEM((stages, BLOCK), jnp.float32),
        baseline=plgpu.SMEM((stages, BLOCK), jnp.float32),
        bits=plgpu.SMEM((stages, 2 * groups, BLOCK), jnp.int32),
        full=plgpu.Barrier(num_arrivals=5, num_barriers=stages),
        free=plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
        turn=plgpu.Barrier(num_barriers=2),
    )

    def body(arrays: Arrays, d_scores: Ref, **scratch: Ref) -> None:
        index, buffers = lax.axis_index("block"), _Buffers(**scratch)
        own_head, key_block = lax.rem(index, plan.heads), groups * lax.div(index, plan.heads)
        steps = 2 * arrays.seen.of_keys.counts[key_block >> 1]
        place = _Place(own_head, arrays.first_head[0] + own_head, key_block, key_block >> 1, steps)
        load, compute = (partial(role, plan, arrays, buffers, place) for role in (_load, _compute))
        split_roles(groups, load, partial(compute, d_scores, d_v))

    shape = plan.heads, key_blocks, len(arrays.q) // BLOCK, BLOCK, BLOCK
    out = jax.ShapeDtypeStruct(shape, signature.dtype, manual_axis_type=UNVARYING)
    blocks = plan.heads * key_blocks // groups
    return kernel("score_gradients", body, blocks, groups + 1, buffers._asdict(), out, plan.interpret)(arrays)


def _load(plan: Plan, arrays: Arrays, buffers: _Buffers, place: _Place) -> None:
    keys, values = (run_of(width, place.head) for width in (plan.signature.key_width, plan.signature.value_width))
    for group in range(plan.groups):
        rows = run_of(BLOCK, place.key_block + group)
        plgpu.copy_gmem_to_smem(arrays.k.at[rows, keys], buffers.k.at[group], buffers.keys_full)
        plgpu.copy_gmem_to_smem(arrays.v.at[rows, values], buffers.v.at[group], buffers.keys_full)

    @pl.loop(0, place.steps)
    def _(step: Array) -> None:
        stage, rows = lax.rem(step, plan.stages), run_of(BLOCK, place.query_block(arrays, step))
        pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(buffers.free.at[stage]))
        for source, target in (
            (arrays.q.at[rows, keys], buffers.q),
            (arrays.d_out.at[rows, values], buffers.d_out),
            (arrays.lse.at[place.head, rows], buffers.lse),
            (arrays.baseline.at[place.head, rows], buffers.baseline),
            (arrays.seen.bits.at[pl.ds(2 * place.key_block, 2 * plan.groups), rows], buffers.bits),
        ):
            plgpu.copy_gmem_to_smem(source, target.at[stage], buffers.full.at[stage])


def _compute(
    plan: Plan, arrays: Arrays, buffers: _Buffers, place: _Place, d_scores: Ref, d_v: Ref, group: Array
) -> None:
    signature, key_block = plan.signature, place.key_block + group
    plgpu.barrier_wait(buffers.keys_full)
    keys, values, outgoing = buffers.k.at[group], buffers.v.at[group], buffers.outgoing.at[group]
    if plan.keys_in_registers:
        keys = plgpu.load(keys, layout=LAYOUT)
    if takes_turns := plan.groups == 2:
        plgpu.barrier_arrive(buffers.turn.at[0], predicate=group == 1)

    def visit(step: Array, d_v_sums: Ref, scores_sums: Ref, d_weights_sums: Ref) -> None:
        stage, query_block = lax.rem(step, plan.stages), place.query_block(arrays, step)
        is_edge = arrays.seen.is_edge[place.key_tile, query_block >> 1] != 0
        plgpu.barrier_wait(buffers.full.at[stage])
        if takes_turns:
            plgpu.barrier_wait(buffers.turn.at[group])
        plgpu.wgmma(scores_sums, keys, buffers.q.at[stage].T)
        plgpu.wgmma(d_weights_sums, values, buffers.d_out.at[stage].T)
        if takes_turns:
            plgpu.barrier_arrive(buffers.turn.at[1 - group])
        scores = plgpu.wgmma_accumulator_load(scores_sums, wait_n=1)
        scores = scores * (signature.scale * math.log2(math.e)) - _per_query(buffers.lse.at[stage])
        scores = lax.cond(is_edge, lambda: _hide(scores, buffers.bits.at[stage], group), lambda: scores)
        weights = jnp.exp2(scores)
        plgpu.wgmma(d_v_sums, weights.astype(signature.dtype), buffers.d_out.at[stage])
        d_weights = plgpu.wgmma_accumulator_load(d_weights_sums, wait_n=1)
        gradient = (weights * (d_weights - _per_query(buffers.baseline.at[stage]))).astype(signature.dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        outgoing[...] = gradient
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(outgoing, d_scores.at[place.own_head, key_block, query_block])
        plgpu.wgmma_wait(0)
        plgpu.barrier_arrive(buffers.free.at[stage], predicate=step + plan.stages < place.steps)

    def walk(d_v_sums: Ref) -> Array:
        square = plgpu.ACC((BLOCK, BLOCK))
        pl.loop(0, place.steps)(lambda step: pl.run_scoped(partial(visit, step, d_v_sums), square, square))
        return d_v_sums[...]

    values[...] = pl.run_scoped(walk, plgpu.ACC((BLOCK, signature.value_width))).astype(signature.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(values, d_v.at[run_of(BLOCK, key_block), run_of(signature.value_width, place.head)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _per_query(vector: Ref) -> Array:
    loaded = plgpu.load(vector, layout=LAYOUT.reduce(0))
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, (BLOCK, BLOCK), (1,)), LAYOUT)


def _hide(scores: Array, bits: Ref, group: Array) -> Array:
    key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=LAYOUT)
    low, high = (_per_query(bits.at[2 * group + word]) for word in (0, 1))
    return jnp.where(jnp.where(key < 32, low, high) >> (key & 31) & 1 != 0, scores, -jnp.inf)
