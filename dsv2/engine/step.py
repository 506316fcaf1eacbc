"""One step on the device, from token ids to sampled ids, and the single array that carries its inputs there."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from dsv2.engine.answer import Answer
from dsv2.engine.scheduler import Chunk
from dsv2.engine.shapes import Shape
from dsv2.model import Model, Pages, Step, forward, head
from dsv2_kernels import sample

# A request's row holds: new tokens, cached tokens, top-k, temperature, top-p, the seed's halves, then its page table.
_FIELDS = 7

type Sampled = Int32[Array, "2 max_batch"]  # Each row's token, and the bits of its log-probability.


def packed_size(shape: Shape, table_width: int) -> int:
    return shape.tokens + shape.rows * (_FIELDS + table_width)


def pack(chunks: list[Chunk[Answer]], shape: Shape, table_width: int, in_flight: dict[Answer, int]) -> np.ndarray:
    """A token that is still on the device is written as -1 - its row in the previous step, which `in_flight` gives."""
    packed = np.zeros(packed_size(shape, table_width), np.int32)
    rows, ids = packed[shape.tokens :].reshape(shape.rows, -1), []
    for row, chunk in zip(rows, chunks, strict=False):
        answer = chunk.request
        ids += answer.tokens[chunk.start : chunk.start + chunk.count] or [-1 - in_flight[answer]]
        row[_FIELDS : _FIELDS + len(answer.pages)] = answer.pages
    packed[: len(ids)] = ids
    used, answers = rows[: len(chunks)], [chunk.request for chunk in chunks]
    used[:, :3] = [(chunk.count, chunk.start, chunk.request.sampling.top_k) for chunk in chunks]
    used.view(np.float32)[:, 3:5] = [(answer.sampling.temperature, answer.sampling.top_p) for answer in answers]
    used.view(np.uint32)[:, 5:7] = [divmod(answer.seed, 2**32) for answer in answers]
    return packed


def step(
    model: Model, pages: Pages, packed: Int32[Array, " packed"], previous: Sampled, shape: Shape
) -> tuple[Pages, Sampled]:
    tokens, rows = packed[: shape.tokens], packed[shape.tokens :].reshape(shape.rows, -1)
    query_lens, context_lens, top_k = rows[:, :3].T
    temperature, top_p = rows[:, 3:5].view(jnp.float32).T
    seeds = rows[:, 5:7].view(jnp.uint32)

    tokens = jnp.where(tokens < 0, previous[0, jnp.maximum(-1 - tokens, 0)], tokens)
    hidden, pages = forward(model, tokens, Step(query_lens, context_lens, rows[:, _FIELDS:], shape.plan), pages)
    if shape.plan is not None:
        hidden = hidden[jnp.cumsum(query_lens) - 1]
    chosen, logprobs = sample(head(model, hidden), temperature, top_k, top_p, seeds, context_lens + query_lens)
    sampled = jnp.stack([chosen, logprobs.view(jnp.int32)])
    return pages, jnp.pad(sampled, ((0, 0), (0, previous.shape[1] - shape.rows)))


def unpack(sampled: Sampled) -> tuple[list[int], list[float]]:
    """Waits for a step, and gives its tokens and their log-probabilities."""
    tokens, bits = np.asarray(sampled)
    return tokens.tolist(), bits.view(np.float32).tolist()


def copy_page(pages: Pages, source_and_target: Int32[Array, " 2"]) -> Pages:
    source, target = source_and_target
    return jax.tree.map(lambda layer: layer.at[target].set(layer[source]), pages)
