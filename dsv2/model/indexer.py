"""The indexer of DeepSeek-V3.2 and GLM-5: a cheap score that picks the keys each query attends to."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import dsv2_kernels as ops
from dsv2.config import Config
from dsv2.model.layers import Init, Layer, LayerNorm, Linear, project
from dsv2.model.module import Module
from dsv2.model.rope import rotate_head
from dsv2.model.sharding import REPLICATED, on_each_device
from dsv2.model.step import TokenLayout
from dsv2_kernels.formulas import contract, write_rows
from dsv2_kernels.routing import Route

_PRODUCTS_AT_A_TIME = 2**26


class Indexer(Module):
    """score(query, key) = Σₕ wₕ·relu(qₕ·k), with one key for all heads. Every device of a mesh computes all of it."""

    def __init__(self, config: Config, init: Init) -> None:
        assert config.indexer is not None and config.q_lora_rank is not None
        self.config, self.mesh = config.indexer, init.mesh
        heads, width = config.indexer.heads, config.indexer.head_dim
        self.wq_b = Linear(config.q_lora_rank, heads * width, init)
        self.wk = Linear(config.hidden_size, width, init)
        self.k_norm = LayerNorm(width, 1e-6, init)
        self.weights_proj = Linear(config.hidden_size, heads, init)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        norm: Layer,
        q_latent: Float[Array, "tokens q_rank"],
        q_norm: Layer,
        layout: TokenLayout,
        pages: Float[Array, "pages page_size width"],
    ) -> tuple[Int[Array, "tokens k"] | None, Array]:
        """Caches the new keys. Returns each query's top positions, or None if the step attends to all of them."""
        config, step = self.config, layout.step
        rotate = partial(rotate_head, cos=layout.cos, sin=layout.sin, interleaved=config.interleaved)

        key, weights = project(x, self.wk, self.weights_proj, norm=norm, dtype=jnp.float32)
        key = rotate(self.k_norm(key)[:, None])[:, 0].astype(pages.dtype)
        pages = write_rows(pages, layout.slots, key)
        if step.route is Route.DENSE:
            return None, pages

        [q] = project(q_latent, self.wq_b, norm=q_norm)
        q = rotate(q.reshape(len(x), config.heads, config.head_dim))
        weights *= (config.heads * config.head_dim) ** -0.5
        if layout.document_starts is not None:
            return _top_in_documents(q, weights, key, layout, config.topk), pages
        # The operation takes its queries back to back; in a decode step an empty sequence has a row too.
        lens = jnp.ones_like(step.query_lens) if step.is_decode else step.query_lens
        top_k = on_each_device(self.mesh, partial(ops.index_topk, k=config.topk), REPLICATED, REPLICATED)(
            layout.pack(q), layout.pack(weights), pages, step.page_table, lens, step.context_lens
        )
        return jnp.where(layout.live[:, None], layout.unpack(top_k), -1), pages


def _top_in_documents(
    q: Float[Array, "tokens heads width"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "tokens width"],
    layout: TokenLayout,
    k: int,
) -> Int[Array, "tokens k"]:
    """`index_topk` for packed documents, which that operation cannot keep apart: it reads a sequence from its start."""
    batch, length = len(layout.step.query_lens), layout.step.plan.query_bucket

    def in_sequence(sequence: tuple[Array, ...]) -> Array:
        keys, q, weights, starts, positions = sequence

        def for_query(query: tuple[Array, ...]) -> Array:
            q, weights, start, position = query
            scores = (weights[:, None] * jax.nn.relu(contract("hd,sd->hs", q, keys, jnp.float32))).sum(0)
            scores = jnp.where(scores == 0, 0, scores)  # top_k would rank -0 below 0.
            visible = (start <= positions) & (positions <= position)
            _, best = jax.lax.top_k(jnp.where(visible, scores, -jnp.inf), min(k, length))
            return jnp.where(visible, positions, -1)[best]

        block = min(max(_PRODUCTS_AT_A_TIME // weights.size, 1), length)
        return jax.lax.map(for_query, (q, weights, starts, positions), batch_size=block)

    rows = jax.lax.stop_gradient((keys, q, weights, layout.document_starts, layout.positions))
    top = jax.lax.map(in_sequence, jax.tree.map(lambda x: x.reshape(batch, length, *x.shape[1:]), rows))
    return jnp.pad(top.reshape(len(q), -1), ((0, 0), (0, max(k - length, 0))), constant_values=-1)
