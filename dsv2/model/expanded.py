"""Per-head (MHA) attention for prefill: the cached context chunk by chunk, then the new tokens among themselves."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Shaped

import dsv2_kernels as ops
from dsv2.model.cache import PAGE_SIZE
from dsv2.model.sharding import REPLICATED, SHARDED, on_each_device
from dsv2.model.step import TokenLayout, locate
from dsv2_kernels.cache_format import CacheFormat
from dsv2_kernels.mla_prefill import mask_shape

type Attended = tuple[Array, Array]  # The output and the log-sum-exp.


def attend_expanded(
    q: Float[Array, "tokens heads nope+rope"],
    latents: Float[Array, "tokens latent"],
    rope_keys: Float[Array, "tokens rope"],
    pages: Shaped[Array, "pages page_size stored"],
    layout: TokenLayout,
    top_k: Int[Array, "tokens k"] | None,
    *,
    format: CacheFormat,
    expand: Callable[[Array], Array],
    value_width: int,
    scale: float,
    output_scale: float | None,
    mesh: Mesh | None,
) -> Float[Array, "tokens heads value"]:
    """`expand` is kv_b_proj, by heads. With `top_k`, each query sees only those positions."""
    step, plan = layout.step, layout.step.plan
    lone = len(step.query_lens) == 1 and not plan.context_chunk
    q, top_k = layout.pack(q), None if top_k is None else layout.pack(top_k)

    def mask_for(spans: ops.Spans, first_keys: Array, longest: int) -> Array | None:
        if top_k is not None:  # It lies within the query's document.
            return ops.pack_mask(top_k, spans, first_keys, queries=plan.query_bucket, keys=longest)
        return None if layout.document_starts is None else _document_mask(layout, layout.document_starts)

    def attend(
        spans: ops.Spans, mask: Array | None, rope_keys: Array, kv: Array, earlier: Attended | None, last: bool
    ) -> Attended:
        kernel = partial(ops.mla_prefill_shared, scale=scale, output_scale=output_scale, lone=lone, rounded=last)
        return on_each_device(
            mesh,
            lambda arrays, mask, earlier: tuple(kernel(*arrays, mask=mask, earlier=earlier)),
            ((SHARDED, REPLICATED, SHARDED, REPLICATED), REPLICATED, SHARDED),
            (SHARDED, SHARDED),
        )((q, rope_keys, kv, spans), mask, earlier)

    own = layout.spans or step.own_spans
    starts, lens, cached, size = own.query_starts, own.query_lens, step.context_lens, plan.context_chunk

    # All sequences' contexts are laid back to back and cut into chunks, so a chunk is full however uneven they are.
    def add_chunk(chunk: Array, so_far: Attended) -> Attended:
        slots = step.slots(*locate(chunk * size + jnp.arange(size), cached))
        stored = jnp.where(slots[:, None] >= 0, pages[slots // PAGE_SIZE, slots % PAGE_SIZE], 0)
        latents, rope_keys = format.split(stored)
        origins = jnp.cumsum(cached) - cached - chunk * size  # Of each context, relative to this chunk.
        first, last = jnp.clip(-origins, 0, cached), jnp.clip(size - origins, 0, cached)
        spans = ops.Spans(starts, lens, jnp.clip(origins, 0, size), last - first, jnp.full_like(lens, size))
        return attend(spans, mask_for(spans, first, size), rope_keys, expand(latents), so_far, last=False)

    context = None
    if size:
        chunks, most = (cached.sum() + size - 1) // size, -(-step.page_table.size * PAGE_SIZE // size)
        nothing = jnp.zeros((*q.shape[:2], value_width), jnp.float32), jnp.full(q.shape[:2], -jnp.inf, jnp.float32)
        context = _bounded_loop(chunks, most, add_chunk, nothing)
    mask = mask_for(own, cached, plan.query_bucket)
    return layout.unpack(attend(own, mask, layout.pack(rope_keys), layout.pack(expand(latents)), context, last=True)[0])


def _document_mask(layout: TokenLayout, starts: Int[Array, " tokens"]) -> Int[Array, "batch padded words"]:
    """The bits of the keys from each query's document on. A span for each document would need their static number."""
    length = layout.step.plan.query_bucket
    batch, padded, words = mask_shape(len(layout.step.query_lens), length, length)
    by_position = jnp.zeros_like(starts, shape=(batch, padded)).at[layout.sequences, layout.positions]
    hidden_bits = by_position.set(starts, mode="drop", wrap_negative_indices=False)[..., None] - 32 * jnp.arange(words)
    return jnp.where(hidden_bits < 32, -1 << hidden_bits.clip(0, 31), 0).astype(jnp.int32)


def _bounded_loop[State](count: Array, most: int, body: Callable[[Array, State], State], state: State) -> State:
    """`fori_loop(0, count, ...)`. JAX cannot reverse that, so derivatives come from `most` turns, some of them idle."""
    traced = jax.make_jaxpr(body)(0, state)  # A derivative rule must be given what the body closes over.

    def turn(closure: list[Array], index: Array, state: State) -> State:
        leaves, tree = jax.tree.flatten(state)
        return jax.tree.unflatten(tree, jax.core.eval_jaxpr(traced.jaxpr, closure, index, *leaves))

    @jax.custom_jvp
    def loop(count: Array, closure: list[Array], state: State) -> State:
        return jax.lax.fori_loop(0, count, partial(turn, closure), state)

    def reversible(count: Array, closure: list[Array], state: State) -> State:
        @jax.checkpoint
        def turn_if_needed(index: Array, state: State) -> State:
            return jax.lax.cond(index < count, partial(turn, closure, index), lambda state: state, state)

        return jax.lax.fori_loop(0, most, turn_if_needed, state)

    loop.defjvp(partial(jax.jvp, reversible))
    return loop(count, list(traced.consts), state)
