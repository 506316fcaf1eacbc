"""Sampling with penalties, biases, min-p and token masks, on the device. Only steps that need one of them run this."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from dsv2.engine.inputs import Inputs, Packed, Sampled, columns
from dsv2.engine.request import Matcher, Request
from dsv2.engine.scheduler import Sequence
from dsv2.engine.shapes import Shape
from dsv2_kernels import sample

_FACTORS = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
SETTINGS = np.dtype([("slot", "i4"), *((name, "f4") for name in _FACTORS)])
_NO_SLOT = 2**30  # Out of range: it reads as zeros, and writes to it are dropped.


class Penalties(NamedTuple):
    """A row for each running sequence. The host fills it at admission, and the device counts from then on."""

    counts: Int32[Array, "slots vocab"]  # How often each token occurs in the output.
    in_prompt: Bool[Array, "slots vocab"]
    bias: Float32[Array, "slots vocab"]

    @classmethod
    def abstract(cls, *shape: int) -> "Penalties":
        return cls._make(jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.bool, jnp.float32))

    @classmethod
    def row(cls, sequence: Sequence, vocab: int) -> "Penalties":
        row = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), cls.abstract(vocab))
        prompt, bias = sequence.request.prompt, sequence.request.sampling.logit_bias
        np.add.at(row.counts, sequence.tokens[len(prompt) :], 1)
        row.in_prompt[prompt] = True
        row.bias[list(bias)] = list(bias.values())
        return row


def fill_slot(penalties: Penalties, slot: Int32[Array, ""], row: Penalties) -> Penalties:
    return jax.tree.map(lambda table, values: table.at[slot].set(values), penalties, row)


def pack_settings(sampling: Mapping[Sequence, int], rows: int) -> Int32[np.ndarray, "rows words"]:
    records = np.zeros(rows, SETTINGS)
    records["slot"], records["repetition_penalty"] = _NO_SLOT, 1
    for sequence, row in sampling.items():
        if not (request := sequence.request).is_plain:
            slot = sequence.slot if request.sampling.is_penalised else _NO_SLOT
            records[row] = (slot, *(getattr(request.sampling, name) for name in _FACTORS))
    return records.view(np.int32).reshape(rows, -1)


def mask_words(vocab: int) -> int:
    return -(-vocab // 32)


def allowed_tokens(request: Request, matcher: Matcher | None, vocab: int) -> Int32[np.ndarray, " words"] | None:
    """The bitmask of what may come next, or None if anything may. Where the two clash, a grammar beats min_tokens."""
    mask = None if matcher is None else matcher.bitmask()
    if len(request.output.ids) >= request.sampling.min_tokens:
        return mask
    bits = np.ones(vocab, np.uint8) if mask is None else np.unpackbits(mask.view(np.uint8), bitorder="little")[:vocab]
    bits[list(request.sampling.stop_tokens)] = 0
    return np.packbits(np.pad(bits, (0, -vocab % 32)), bitorder="little").view(np.int32) if bits.any() else mask


def adjust_and_sample(
    packed: Packed,
    penalties: Penalties,
    sampled: Sampled,
    mask: Int32[Array, "rows mask_words"],
    logits: Float32[Array, "rows vocab"],
    settings: Int32[Array, "rows words"],
) -> tuple[Packed, Penalties, Sampled, Int32[Array, "rows mask_words"]]:
    """The first four are given back in place, so that the forward pass finds its buffers at the same addresses."""
    (rows, vocab), given = logits.shape, columns(settings, SETTINGS)
    inputs = Inputs.unpack(packed, Shape.decode(rows))
    min_p, repetition, presence, frequency = (given[name][:, None] for name in _FACTORS)
    counts, in_prompt, bias = (table.at[given["slot"]].get(mode="fill", fill_value=0) for table in penalties)

    scores = logits + bias
    scores = jnp.where(
        in_prompt | (counts > 0), jnp.where(scores < 0, scores * repetition, scores / repetition), scores
    )
    scores -= presence * (counts > 0) + frequency * counts
    allowed = (mask[:, :, None] >> jnp.arange(32) & 1).reshape(rows, -1)[:, :vocab]
    scores = jnp.where(allowed, scores, -jnp.inf)
    tokens = _draw(scores, min_p[:, 0], inputs)

    logprobs = logits[jnp.arange(rows), tokens] - jax.nn.logsumexp(logits, -1)
    penalties = penalties._replace(counts=penalties.counts.at[given["slot"], tokens].add(1, mode="drop"))
    sampled = sampled.at[0, :, :rows].set(jnp.stack([tokens, logprobs.view(jnp.int32)]))
    return inputs.next_decode_step(tokens, inputs.history), penalties, sampled, mask


def _draw(
    scores: Float32[Array, "rows vocab"], min_p: Float32[Array, " rows"], inputs: Inputs
) -> Int32[Array, " rows"]:
    """Min-p cuts after top-k and top-p, as in transformers.

    Every cut keeps the tokens above some threshold. So a draw that min-p rejects shows that min-p is the narrowest
    cut, and the row is drawn again under it alone, with the same noise.
    """
    rows, temperature = jnp.arange(len(scores)), inputs.temperature
    tokens, _ = sample(scores, temperature, inputs.top_k, inputs.top_p, inputs.seeds, inputs.lengths)
    least = jnp.where(min_p > 0, scores.max(-1) + temperature * jnp.log(min_p), -jnp.inf)
    rejected = scores[rows, tokens] < least
    narrowed, uncut = jnp.where(scores >= least[:, None], scores, -jnp.inf), (0 * rows, jnp.ones(len(rows)))
    redrawn, _ = sample(narrowed, temperature * rejected, *uncut, inputs.seeds, inputs.lengths)
    return jnp.where(rejected, redrawn, tokens)
