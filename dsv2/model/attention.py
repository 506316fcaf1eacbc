"""Multi-head latent attention. Each token caches one short row, from which every head's key and value derive."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import dsv2_kernels as ops
from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.cache import LayerPages, cache_format
from dsv2.model.capture import Recorder, attention_weights
from dsv2.model.expanded import attend_expanded
from dsv2.model.indexer import Indexer
from dsv2.model.layers import Init, Layer, Linear, RMSNorm, effective_weight, is_stock, project
from dsv2.model.module import Module
from dsv2.model.rope import rotate_tail
from dsv2.model.sharding import COLUMN_PARALLEL, REPLICATED, ROW_PARALLEL, SHARDED, on_each_device
from dsv2.model.step import TokenLayout
from dsv2_kernels.cache_format import CacheFormat, cache_dtype_of
from dsv2_kernels.formulas import write_rows
from dsv2_kernels.mla_absorb.reference import LATENT_EPS
from dsv2_kernels.mla_prepare.reference import Prepared, as_stored
from dsv2_kernels.routing import Route, may_fuse_output_quantisation


class Attention(Module):
    def __init__(self, config: Config, layer: int, init: Init) -> None:
        self.config, self.mesh = config, init.mesh
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if config.q_lora_rank is None:
            self.q_proj = Linear(hidden, heads * (nope + rope), init, COLUMN_PARALLEL)
        else:
            self.q_a_proj = Linear(hidden, config.q_lora_rank, init)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, LATENT_EPS, init)
            self.q_b_proj = Linear(config.q_lora_rank, heads * (nope + rope), init, COLUMN_PARALLEL)
        self.kv_a_proj_with_mqa = Linear(hidden, latent + rope, init)
        self.kv_a_layernorm = RMSNorm(latent, LATENT_EPS, init)
        self.kv_b_proj = Linear(latent, heads * (nope + value), init, COLUMN_PARALLEL)
        self.o_proj = Linear(heads * value, hidden, init, ROW_PARALLEL)
        self.indexer = Indexer(config, init) if config.indexer and config.indexer.layers[layer] else None
        # Set this to give o_proj the heads' outputs rounded to fp8 at that static scale.
        self.output_scale: float | None = None

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        norm: Layer,
        layout: TokenLayout,
        pages: LayerPages,
        top_k: Int[Array, "tokens k"] | None,
        record: Recorder,
    ) -> tuple[Float[Array, "tokens hidden"], LayerPages, Int[Array, "tokens k"] | None]:
        """x + attention(norm(x)). `top_k` comes from the layer before, for the layers that have no indexer."""
        config, (latents, index_keys) = self.config, pages
        if config.q_lora_rank is None:
            q, kv = project(x, self.q_proj, self.kv_a_proj_with_mqa, norm=norm)
        else:
            q_latent, kv = project(x, self.q_a_proj, self.kv_a_proj_with_mqa, norm=norm)
            [q] = project(q_latent, self.q_b_proj, norm=self.q_a_layernorm)
            if self.indexer is not None and index_keys is not None:
                top_k, index_keys = self.indexer(x, norm, q_latent, self.q_a_layernorm, layout, index_keys)
        q = q.reshape(len(x), config.num_attention_heads, -1)

        attend = self._absorbed if layout.step.route is Route.MQA else self._expanded
        out, latents = attend(q, kv, layout, latents, top_k)
        if self.output_scale is not None:
            if out.dtype != jnp.float8_e4m3fn:
                out = ops.quantise_output(out, self.output_scale)
            out = (out.astype(jnp.float32) * self.output_scale).astype(x.dtype)

        record("top_k", lambda: top_k)
        record("attention", lambda: self._weights(q, kv, layout, top_k))
        [x] = project(out.reshape(len(x), -1), self.o_proj, residual=x)
        return x, LayerPages(latents, index_keys), top_k

    def _cache_rows(self, kv: Array, layout: TokenLayout) -> Float[Array, "tokens latent+rope"]:
        latent, key = jnp.split(kv, [self.config.kv_lora_rank], axis=-1)
        key = rotate_tail(key[:, None], layout.cos, layout.sin)[:, 0]
        return jnp.concatenate([self.kv_a_layernorm(latent).astype(kv.dtype), key], axis=-1)

    def _expand(self, latents: Float[Array, "keys latent"]) -> Float[Array, "keys heads nope+value"]:
        """Each head's own part of its key, and its value."""
        [kv] = project(latents, self.kv_b_proj)
        return kv.reshape(len(latents), self.config.num_attention_heads, -1)

    def _prepare(self, q: Array, kv: Array, layout: TokenLayout, pages: Array, format: CacheFormat) -> Prepared:
        """New tokens see one another's rows as they are stored, so it makes no difference where a prompt is cut."""
        norm = self.kv_a_layernorm
        if is_stock(norm) and norm.weight.dtype == q.dtype:  # The kernel would round a wider gain.
            inputs, outputs = (SHARDED, *[REPLICATED] * 6), (SHARDED, *[REPLICATED] * 3)
            prepare = on_each_device(self.mesh, partial(ops.mla_prepare, eps=norm.eps), inputs, outputs)
            return prepare(q, kv, norm.weight[...], layout.cos, layout.sin, pages, layout.slots)
        stored = as_stored(format, self._cache_rows(kv, layout))
        q = rotate_tail(q, layout.cos, layout.sin)
        return q, *format.split(stored), write_rows(pages, layout.slots, stored)

    def _expanded(
        self, q: Array, kv: Array, layout: TokenLayout, pages: Array, top_k: Array | None
    ) -> tuple[Array, Array]:
        """MHA: a third of the arithmetic for each pair of tokens, once keys and values are expanded."""
        step, format = layout.step, cache_format(self.config, kv.dtype, cache_dtype_of(pages))
        q, latents, rope_keys, pages = self._prepare(q, kv, layout, pages, format)
        fuse = may_fuse_output_quantisation(
            has_context=step.plan.context_chunk > 0,
            topk=None if top_k is None else top_k.shape[1],
            sequence_len=step.plan.query_bucket,
        )
        out = attend_expanded(
            q,
            latents,
            rope_keys,
            pages,
            layout,
            top_k,
            format=format,
            expand=self._expand,
            value_width=self.config.v_head_dim,
            scale=self.config.softmax_scale,
            output_scale=self.output_scale if fuse else None,
            mesh=self.mesh,
        )
        return out, pages

    def _absorbed(
        self, q: Array, kv: Array, layout: TokenLayout, pages: Array, top_k: Array | None
    ) -> tuple[Array, Array]:
        """MQA: kv_b_proj moves onto the query and the output, so all heads read the cache's rows as they are."""
        config, step = self.config, layout.step
        if not is_stock(self.kv_a_layernorm):
            raise Error("kv_a_layernorm is fused into the cache write and cannot be replaced; change its weight")
        kv_b = effective_weight(self.kv_b_proj, "kv_b_proj", config.kv_lora_rank, q.dtype)
        on_heads = partial(on_each_device, self.mesh)
        eps = self.kv_a_layernorm.eps
        arrays = (q, kv, self.kv_a_layernorm.weight[...], kv_b, layout.cos, layout.sin, pages, layout.slots)
        specs = (SHARDED, REPLICATED, REPLICATED, COLUMN_PARALLEL, *[REPLICATED] * 4)

        if top_k is None:
            attend = partial(ops.mla_attend, scale=config.softmax_scale, value_dim=config.v_head_dim, eps=eps)
            return on_heads(attend, (*specs, REPLICATED, REPLICATED), (SHARDED, REPLICATED))(
                *arrays, step.page_table, layout.positions + 1
            )
        q, pages = on_heads(partial(ops.mla_absorb, eps=eps), specs, (SHARDED, REPLICATED))(*arrays)
        sparse = partial(ops.sparse_mla, scale=config.softmax_scale, latent=config.kv_lora_rank)
        out = on_heads(sparse, (SHARDED, REPLICATED, REPLICATED), SHARDED)(
            q, pages, step.slots(layout.sequences[:, None], top_k)
        )
        value_up = partial(ops.value_up, value_dim=config.v_head_dim)
        return on_heads(value_up, (SHARDED, COLUMN_PARALLEL), SHARDED)(out, kv_b), pages

    def _weights(self, q: Array, kv: Array, layout: TokenLayout, top_k: Array | None) -> Array:
        latents, rope_keys = jnp.split(self._cache_rows(kv, layout), [self.config.kv_lora_rank], axis=-1)
        own = self._expand(latents)[..., : self.config.qk_nope_head_dim]
        keys = jnp.concatenate([own, jnp.repeat(rope_keys[:, None], own.shape[1], axis=1)], axis=-1)
        return attention_weights(rotate_tail(q, layout.cos, layout.sin), keys, layout, top_k, self.config.softmax_scale)
