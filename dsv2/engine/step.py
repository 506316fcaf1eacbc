"""The stages of one step, from token ids to sampled ids, and the single array that carries its inputs to the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from dsv2.engine.answer import Answer
from dsv2.engine.scheduler import Chunk
from dsv2.engine.shapes import BURST, Shape
from dsv2.model import Model, Pages, Step, head
from dsv2.model.cache import LayerPages, row_major
from dsv2.model.capture import Recorder
from dsv2.model.step import Rows
from dsv2.model.transformer import DecoderLayer
from dsv2_kernels import sample

# A request's row holds: new tokens, cached tokens, top-k, temperature, top-p, the seed's halves, then its page table.
_FIELDS = 7

type Sampled = Int32[Array, "burst 2 max_batch"]  # Newest first: each row's token and its log-probability's bits.
type Places = dict[str, Any]  # The fields of `Rows`.


def packed_size(shape: Shape, table_width: int) -> int:
    return shape.tokens + shape.rows * (_FIELDS + table_width + 2 * BURST)


def pack(chunks: list[Chunk[Answer]], shape: Shape, table_width: int, in_flight: dict[Answer, int]) -> np.ndarray:
    """A token that is still on the device is written as -1 - its row in the previous step, which `in_flight` gives."""
    packed = np.zeros(packed_size(shape, table_width), np.int32)
    rows, ids = _parts(packed, shape)[1], []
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


def embed(
    model: Model, packed: Int32[Array, " packed"], previous: Sampled, shape: Shape
) -> tuple[Float[Array, "tokens hidden"], Places]:
    tokens, rows, _ = _parts(packed, shape)
    tokens = jnp.where(tokens < 0, previous[0, 0, jnp.maximum(-1 - tokens, 0)], tokens)
    step = Step(rows[:, 0], rows[:, 1], rows[:, _FIELDS:], shape.plan)
    return model.embed_tokens(tokens), vars(Rows.of(step, shape.tokens, model.config))


def apply_layer(
    layer: DecoderLayer,
    pages: LayerPages,
    x: Float[Array, "tokens hidden"],
    places: Places,
    top_k: Int32[Array, "tokens k"] | None,
    mesh: Mesh | None,
) -> tuple[LayerPages, Float[Array, "tokens hidden"], Int32[Array, "tokens k"] | None]:
    x, pages, top_k = layer(x, Rows(**places), pages, top_k, Recorder())
    return row_major((pages,), mesh)[0], x, top_k


def choose(
    model: Model, x: Float[Array, "tokens hidden"], packed: Int32[Array, " packed"], previous: Sampled, shape: Shape
) -> tuple[Int32[Array, " packed"] | None, Sampled]:
    """Samples. A decode step also packs the step after it, so that a burst needs nothing from the host."""
    _, rows, history = _parts(packed, shape)
    query_lens, context_lens, top_k = rows[:, :3].T
    temperature, top_p = rows[:, 3:5].view(jnp.float32).T
    seeds, lengths = rows[:, 5:7].view(jnp.uint32), context_lens + query_lens
    last = x if shape.plan is None else x[jnp.cumsum(query_lens) - 1]
    tokens, logprobs = sample(head(model, last), temperature, top_k, top_p, seeds, lengths)

    history = jnp.concatenate([jnp.stack([tokens, logprobs.view(jnp.int32)])[None], history[:-1]])
    sampled = jnp.pad(history, ((0, 0), (0, 0), (0, previous.shape[-1] - shape.rows)))
    if shape.plan is not None:
        return None, sampled
    rows = jnp.where(jnp.arange(rows.shape[1]) == 1, lengths[:, None], rows)
    return jnp.concatenate([tokens, rows.ravel(), history.ravel()]), sampled


def unpack(sampled: Sampled, steps: int) -> list[tuple[list[int], list[float]]]:
    """Waits for a burst, and gives the tokens and the log-probabilities of each of its steps in turn."""
    return [(tokens.tolist(), bits.view(np.float32).tolist()) for tokens, bits in np.asarray(sampled)[steps - 1 :: -1]]


def _parts(packed: Any, shape: Shape) -> tuple[Any, Any, Any]:
    """The step's token ids, a row for each request, and what the burst has sampled so far."""
    end = len(packed) - BURST * 2 * shape.rows
    rows, history = packed[shape.tokens : end].reshape(shape.rows, -1), packed[end:].reshape(BURST, 2, -1)
    return packed[: shape.tokens], rows, history


def copy_page(pages: Pages, source_and_target: Int32[Array, " 2"], mesh: Mesh | None) -> Pages:
    source, target = source_and_target
    return row_major(jax.tree.map(lambda layer: layer.at[target].set(layer[source]), pages), mesh)
