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
from dsv2.model import Model, PrefillPlan, Step, forward, head, new_pages, plan_prefill
from dsv2_platforms import describe

_HEAD_ROWS = 128  # The logits of a whole window would take gigabytes.


def token_logprobs(model: Model, tokens: Sequence[int], window: int) -> Iterator[Float[np.ndarray, " tokens"]]:
    """The log-probability of every token but the first, a window at a time. Each window starts with no context."""
    longest = min(window, len(tokens) - 1)
    bucket = -(-longest // _HEAD_ROWS) * _HEAD_ROWS
    plan = plan_prefill(model, batch=1, query_bucket=bucket, context_chunk=0, query_len=longest, sequence_len=longest)
    options = compiler_options(describe(devices_of(model)[0]).platform)
    score = jax.jit(partial(_score, plan=plan), compiler_options=options)
    for start in range(0, len(tokens) - 1, window):
        text = np.array(tokens[start : start + window + 1], np.int32)
        length = len(text) - 1
        yield np.asarray(score(model, np.pad(text, (0, bucket - length)), np.array([length], np.int32)))[:length]


def _score(
    model: Model, text: Int[Array, " tokens+1"], length: Int[Array, " 1"], plan: PrefillPlan
) -> Float[Array, " tokens"]:
    count = pages_for(plan.query_bucket)
    step = Step(length, jnp.zeros_like(length), jnp.arange(count)[None], plan)
    hidden, _ = forward(model, text[:-1], step, new_pages(model, count))

    def block(rows: tuple[Array, Array]) -> Array:
        hidden, targets = rows
        return jnp.take_along_axis(jax.nn.log_softmax(head(model, hidden)), targets[:, None], axis=-1)

    blocks = hidden.reshape(-1, _HEAD_ROWS, hidden.shape[-1]), text[1:].reshape(-1, _HEAD_ROWS)
    return jax.lax.map(block, blocks).ravel()
