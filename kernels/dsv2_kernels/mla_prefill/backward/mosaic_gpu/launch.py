"""Shares the work out over the workspace, and starts the three kernels."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from dsv2_kernels.blocked_matmul import BLOCK, TILE, Matmul, Ref, Work, run_of
from dsv2_kernels.mla_prefill.backward.mosaic_gpu.scores import Arrays, Plan, score_gradients
from dsv2_kernels.mla_prefill.backward.mosaic_gpu.visibility import Walks, visibility
from dsv2_kernels.mla_prefill.backward.reference import Gradients, Pair, Signature
from dsv2_kernels.mla_prefill.reference import Keys, Mask, Queries, Values
from dsv2_kernels.mla_prefill.spans import QueryRows, Spans, locate_rows
from dsv2_platforms import Target

WORKSPACE = 2 << 30  # Bytes, for the scores' gradient.
ROUNDS = 4  # Thread blocks for each SM that keep the card full to the end of a launch. More heads would overflow L2.


def gradients(
    target: Target,
    signature: Signature,
    q: Queries,
    k: Keys,
    v: Values,
    spans: Spans,
    mask: Mask,
    saved: Pair,
    cotangents: Pair,
) -> Gradients:
    (out, lse), (d_out, d_lse), heads = saved, cotangents, q.shape[1]
    query_tiles, key_tiles = pl.cdiv(len(q), TILE), pl.cdiv(len(k), TILE)
    # How many tiles of queries, summed over heads, have room for their scores against all the keys.
    room = max(WORKSPACE // (2 * TILE * TILE * key_tiles), 1)
    most = max(1, min(room // query_tiles, ROUNDS * (target.device.cores or 1) // min(query_tiles, key_tiles)))
    plan = Plan(signature, max(size for size in range(1, most + 1) if heads % size == 0), target.interpret)

    # The gradient of a score is its weight times (d_out · value - baseline). A row that sees no key has no weights.
    # Without the barrier XLA fuses the sum into the transposition that follows, and reads at an eighth of the speed.
    baseline = lax.optimization_barrier(jnp.sum(out.astype(jnp.float32) * d_out, axis=-1).ravel())
    baseline = baseline.reshape(lse.shape) - d_lse
    lse, baseline = (jnp.where(lse == -jnp.inf, 0, each) for each in (lse * math.log2(math.e), baseline))
    parts = pl.cdiv(query_tiles, room)
    by_query = q, d_out, lse, baseline, locate_rows(spans, len(q))
    by_query = jax.tree.map(partial(_in_whole_tiles, tiles=parts * pl.cdiv(query_tiles, parts)), by_query)
    launch = partial(_launch, plan, _in_whole_tiles(k, key_tiles), _in_whole_tiles(v, key_tiles), mask)

    def add_part(sums: tuple[Array, Array], part: Any) -> tuple[tuple[Array, Array], Array]:
        d_q, d_k, d_v = launch(*part)
        return (sums[0] + d_k, sums[1] + d_v), d_q

    if parts == 1:
        d_q, d_k, d_v = launch(*by_query)
    else:
        d_k, d_v = (jnp.zeros((key_tiles * TILE, *each.shape[1:]), jnp.float32) for each in (k, v))
        by_part = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), by_query)
        (d_k, d_v), d_q = lax.scan(add_part, (d_k, d_v), by_part)
    return d_q.reshape(-1, *q.shape[1:])[: len(q)], d_k[: len(k)].astype(k.dtype), d_v[: len(v)].astype(v.dtype)


def _in_whole_tiles(rows: Array, tiles: int) -> Array:
    return jnp.pad(rows, [(0, tiles * TILE - len(rows))] + [(0, 0)] * (rows.ndim - 1))


@jax.jit(static_argnums=0)  # So that a model's layers share one trace and one lowering.
def _launch(
    plan: Plan, k: Keys, v: Values, mask: Mask, q: Queries, d_out: Array, lse: Array, baseline: Array, rows: QueryRows
) -> Gradients:
    heads, seen = q.shape[1], visibility(rows, mask, len(k))
    q, k, v, d_out = (x.reshape(len(x), -1) for x in (q, k, v, d_out))
    d_q, d_k, d_v = (jax.new_ref(lax.empty(x.shape, x.dtype)) for x in (q, k, v))
    lse, baseline = lse.T, baseline.T

    @pl.loop(0, heads // plan.heads)
    def _(turn: Array) -> None:
        first_head = jnp.full(1, turn * plan.heads, jnp.int32)
        d_scores = score_gradients(plan, Arrays(q, k, v, d_out, lse, baseline, seen, first_head), d_v)
        _multiply(plan, d_scores, q, seen.of_keys, first_head, d_k, for_queries=False)
        _multiply(plan, d_scores, k, seen.of_queries, first_head, d_q, for_queries=True)

    return jax.tree.map(lambda ref: jax.freeze(ref).reshape(len(ref), heads, -1), (d_q, d_k, d_v))


def _multiply(
    plan: Plan, d_scores: Array, other: Array, walks: Walks, first_head: Array, out: Ref, *, for_queries: bool
) -> None:
    """d_k = scale · d_scores q, or d_q = scale · d_scoresᵀ k, for one launch's heads."""
    signature, tiles = plan.signature, len(walks.counts)
    width = signature.key_width

    def work(index: Array, d_scores: Ref, other: Ref, walks: Walks, first_head: Ref) -> Work:
        own_head, tile = lax.rem(index, plan.heads), lax.div(index, plan.heads)
        tile = tiles - 1 - tile if for_queries else tile  # The longest walks first, if attention is causal.
        head = first_head[0] + own_head

        def block(step: Array) -> Array:
            return 2 * walks.tiles[tile, step >> 1] + (step & 1)

        def left(step: Array, half: int) -> Ref:
            own, met = 2 * tile + half, block(step)
            return d_scores.at[own_head, met, own] if for_queries else d_scores.at[own_head, own, met]

        return Work(
            steps=2 * walks.counts[tile],
            left=left,
            right=lambda step: other.at[run_of(BLOCK, block(step)), run_of(width, head)],
            out=lambda half, column: out.at[run_of(BLOCK, 2 * tile + half), run_of(BLOCK, 0, head * width + column)],
            scale=signature.scale,
        )

    name, matmul = "query_gradients" if for_queries else "key_gradients", Matmul(signature.dtype, width, for_queries)
    matmul(name, work, tiles * plan.heads, plan.interpret, d_scores, other, walks, first_head, out=())
