"""The terms of a training loss."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from dsv2.config import Config
from dsv2.errors import Error
from dsv2.model.batch import Batch
from dsv2.model.packing import known, numbers
from dsv2_kernels import RouterRule

LOGITS_AT_A_TIME = 2**26  # 256 MiB of float32.


class LossTerms(NamedTuple):
    """By row, so that the means are the whole batch's however devices share it."""

    logprobs: Float[Array, "batch length"]
    predicted: Bool[Array, "batch length"]
    imbalance: Float[Array, " batch"]
    documents: Int[Array, " batch"]

    def cross_entropy(self, weights: Float[Array, "batch length"]) -> Float[Array, ""]:
        """0 if no token counts."""
        weights = jnp.where(self.predicted, weights, 0)
        total = weights.sum()
        return -(weights * self.logprobs).sum() / jnp.where(total == 0, 1, total)

    def balance_loss(self) -> Float[Array, ""]:
        return self.imbalance.sum() / jnp.maximum(self.documents.sum(), 1)


def token_weights(weights: ArrayLike | None, batch: Batch) -> Float[Array, "batch length"]:
    """Checked. Under `jit` a negative weight becomes NaN, since it may well be a label of -100."""
    shape = batch.size, batch.length
    array = jnp.ones(shape) if weights is None else numbers(weights, "weights")
    if array.shape != shape:
        raise Error(f"weights has shape {list(array.shape)}, but tokens has {list(shape)}")
    if (values := known(weights)) is not None and not ((values >= 0) & (values < math.inf)).all():
        raise Error("weights must be finite and not negative; for a loss of another form, use model.logprobs")
    return jnp.where(array < 0, jnp.nan, array.astype(jnp.float32))


def is_balanced(factor: float, config: Config) -> bool:
    """Whether a loss with this factor needs the routers' values. It does if the factor is traced."""
    if numbers(factor, "balance").ndim or ((value := known(factor)) is not None and not 0 <= value < math.inf):
        raise Error(f"balance must be a number that is finite and not negative, not {factor!r}")
    if value and not any(config.moe_layers):
        raise Error(f"balance is {factor}, but this model has no routed experts")
    return value is None or bool(value)


def token_logprobs(
    head: Callable[[Array], Array], hidden: Float[Array, "tokens hidden"], batch: Batch, vocabulary: int
) -> Float[Array, "batch length"]:
    """Each token's log-probability, or 0 if nothing comes before it. Both passes make the logits a block at a time."""
    previous, ids = batch.previous, batch.ids(vocabulary)
    rows = jnp.arange(len(ids))[:, None]
    targets = jnp.zeros_like(ids).at[rows, previous].set(ids, mode="drop", wrap_negative_indices=False)

    @jax.checkpoint
    def of_block(block: tuple[Array, Array]) -> Array:
        logits, is_target = head(block[0]), block[1][:, None] == jnp.arange(vocabulary)
        return logits.sum(-1, where=is_target) - jax.nn.logsumexp(logits, -1)

    # A power of two divides the usual numbers of tokens, and suits a matmul.
    size = min(len(hidden), 1 << max((LOGITS_AT_A_TIME // vocabulary).bit_length() - 1, 0))

    def in_blocks(x: Array) -> Array:
        return jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    of_next = jax.lax.map(of_block, (in_blocks(hidden), in_blocks(targets.ravel()))).ravel()[: ids.size]
    return jnp.where(previous < 0, 0, of_next.reshape(ids.shape)[rows, previous])


def imbalance(
    logits: Float[Array, "tokens experts"], ids: Int[Array, "tokens k"], rule: RouterRule, batch: Batch
) -> Float[Array, " batch"]:
    """One layer's Σᵢ fᵢ·Pᵢ, summed over each row's documents. It is 1 for a document whose load is even.

    fᵢ is expert i's share of the document's choices, times the number of experts, and Pᵢ its mean share of the scores.
    """
    (tokens, experts), real = logits.shape, batch.real.ravel()
    shares = jax.nn.softmax(logits if rule.scoring == "softmax" else jax.nn.log_sigmoid(logits))
    documents = jnp.where(real, jnp.cumsum(batch.starts.ravel()) - 1, tokens)
    counts = jax.ops.segment_sum(jax.nn.one_hot(ids, experts).sum(1), documents, tokens)
    lengths = jax.ops.segment_sum(jnp.ones(tokens), documents, tokens).clip(min=1)[:, None]
    load = counts * experts / (rule.top_k * lengths)
    terms = shares * (load / lengths).at[documents].get(mode="fill", fill_value=0)
    return terms.reshape(len(batch.rows), -1).sum(-1)
