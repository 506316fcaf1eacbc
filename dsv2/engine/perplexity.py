"""How well a model predicts a text, through the same prefill that generation uses."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsv2.engine.compiler import compiler_options
from dsv2.engine.runner import devices_of
from dsv2.engine.sizing import pages_for
from dsv2.engine.step import Places, apply_layer
from dsv2.model import Model, PrefillPlan, Step, head, new_pages, plan_prefill
from dsv2.model.step import Rows
from dsv2_platforms import describe

_HEAD_ROWS = 128  # The logits of a whole window would take gigabytes.


def token_logprobs(model: Model, tokens: Sequence[int], window: int) -> Iterator[Float[np.ndarray, " tokens"]]:
    """The log-probability of every token but the first, a window at a time. Each window starts with no context."""
    longest = min(window, len(tokens) - 1)
    bucket = -(-longest // _HEAD_ROWS) * _HEAD_ROWS
    plan = plan_prefill(model, batch=1, query_bucket=bucket, context_chunk=0, query_len=longest, sequence_len=longest)
    jit = partial(jax.jit, compiler_options=compiler_options(describe(devices_of(model)[0]).platform, graph=False))
    embed, layer, score = jit(partial(_embed, plan=plan)), jit(partial(apply_layer, mesh=model.mesh)), jit(_score)
    table = np.arange(pages_for(bucket), dtype=np.int32)[None]
    pages = new_pages(model, table.size)
    for start in range(0, len(tokens) - 1, window):
        length = min(window, len(tokens) - 1 - start)
        text = np.pad(np.array(tokens[start : start + length + 1], np.int32), (0, bucket - length))
        x, places = embed(model, text[:-1], np.array([length], np.int32), table)
        top_k = None
        for module, layer_pages in zip(model.layers, pages, strict=True):
            _, x, top_k = layer(module, layer_pages, x, places, top_k)
        yield np.asarray(score(model, x, text[1:]))[:length]


def _embed(
    model: Model,
    tokens: Int[Array, " tokens"],
    length: Int[Array, " 1"],
    table: Int[Array, "1 pages"],
    plan: PrefillPlan,
) -> tuple[Float[Array, "tokens hidden"], Places]:
    step = Step(length, jnp.zeros_like(length), table, plan)
    return model.embed_tokens(tokens), vars(Rows.of(step, len(tokens), model.config))


def _score(model: Model, x: Float[Array, "tokens hidden"], targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
    def block(rows: tuple[Array, Array]) -> Array:
        x, targets = rows
        return jnp.take_along_axis(jax.nn.log_softmax(head(model, x)), targets[:, None], axis=-1)

    return jax.lax.map(block, (x.reshape(-1, _HEAD_ROWS, x.shape[-1]), targets.reshape(-1, _HEAD_ROWS))).ravel()
