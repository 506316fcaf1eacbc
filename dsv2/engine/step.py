"""The stages of one step on the device, from token ids to sampled ids or to logits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int32

from dsv2.engine.inputs import Inputs, Packed, Sampled
from dsv2.engine.scheduler import Kind
from dsv2.engine.shapes import Shape
from dsv2.model import Model, Pages, Step, head
from dsv2.model.cache import LayerPages, row_major
from dsv2.model.capture import Recorder
from dsv2.model.step import TokenLayout
from dsv2.model.transformer import DecoderLayer
from dsv2_kernels import sample

type Hidden = Float[Array, "tokens hidden"]
type Rows = Bool[Array, " tokens"]


def embed(model: Model, packed: Packed, previous: Sampled, shape: Shape) -> tuple[Hidden, TokenLayout, Rows]:
    """Also gives the rows from which a token will be sampled."""
    inputs = Inputs.unpack(packed, shape)
    tokens = jnp.where(inputs.tokens < 0, previous[0, 0, jnp.maximum(-1 - inputs.tokens, 0)], inputs.tokens)
    step = Step(inputs.query_lens, inputs.context_lens, inputs.page_table, shape.plan)
    layout = TokenLayout.of(step, shape.tokens, model.config)
    wanted = layout.positions == jnp.where(inputs.samples, inputs.lengths - 1, -2)[layout.sequences]
    spans = None if step.is_decode else step.own_spans
    return model.embed_tokens(tokens), replace(layout, spans=spans, routed=layout.live), wanted


def apply_layer(
    layer: DecoderLayer,
    x: Hidden,
    layout: TokenLayout,
    pages: LayerPages,
    top_k: Int32[Array, "tokens k"] | None,
    mesh: Mesh | None,
) -> tuple[Hidden, LayerPages, Int32[Array, "tokens k"] | None]:
    x, pages, top_k = layer(x, layout, pages, top_k, Recorder())
    return x, row_major((pages,), mesh)[0], top_k


def sample_tokens(
    model: Model, x: Hidden, packed: Packed, previous: Sampled, shape: Shape
) -> tuple[Packed | None, Sampled]:
    """Samples. A decode step also packs the step after it, so that a burst needs nothing from the host."""
    inputs = Inputs.unpack(packed, shape)
    logits = _last_logits(model, x, inputs, shape)
    tokens, logprobs = sample(logits, inputs.temperature, inputs.top_k, inputs.top_p, inputs.seeds, inputs.lengths)
    history = jnp.concatenate([jnp.stack([tokens, logprobs.view(jnp.int32)])[None], inputs.history[:-1]])
    sampled = jnp.pad(history, ((0, 0), (0, 0), (0, previous.shape[-1] - shape.rows)))
    return inputs.next_decode_step(tokens, history) if shape.kind is Kind.DECODE else None, sampled


def compute_logits(
    model: Model, x: Hidden, packed: Packed, previous: Sampled, shape: Shape
) -> tuple[Packed, Float[Array, "rows vocab"]]:
    """In place of `sample_tokens`, for a step that samples in a program of its own."""
    inputs = Inputs.unpack(packed, shape)
    return packed if shape.kind is Kind.DECODE else inputs.with_one_token_a_row(), _last_logits(model, x, inputs, shape)


def _last_logits(model: Model, x: Hidden, inputs: Inputs, shape: Shape) -> Float[Array, "rows vocab"]:
    return head(model, x if shape.kind is Kind.DECODE else x[jnp.cumsum(inputs.query_lens) - 1])


def copy_pages(pages: Pages, pairs: Int32[Array, "copies 2"], mesh: Mesh | None) -> Pages:
    """From the first page of each pair to the second. All are read before any is written."""
    sources, targets = pairs.T
    return row_major(jax.tree.map(lambda layer: layer.at[targets].set(layer[sources]), pages), mesh)
