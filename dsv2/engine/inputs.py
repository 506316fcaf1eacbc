"""A step's inputs by name, and the single int32 array that carries them to the device.

The array holds the step's token ids, then a record for each row, then what the burst has sampled so far. The records'
layout is a NumPy structured dtype, from which the device's slices are derived too.
"""

from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from dsv2.engine.scheduler import Chunk, Kind, Sequence
from dsv2.engine.shapes import BURST, Shape

type Packed = Int32[Array, " packed"]
type Sampled = Int32[Array, "burst 2 rows"]  # Newest step first: each row's token, and its log-probability's bits.


@cache
def _row_dtype(table_width: int) -> np.dtype:
    lengths = [("query_lens", "i4"), ("context_lens", "i4"), ("steps", "i4"), ("samples", "i4")]
    sampling = [("top_k", "i4"), ("temperature", "f4"), ("top_p", "f4"), ("seeds", "u4", (2,))]
    return np.dtype([*lengths, *sampling, ("page_table", "i4", (table_width,))])


_HEADER_WORDS = _row_dtype(0).itemsize // 4


def columns(records: Int32[Array, "rows words"], dtype: np.dtype) -> dict[str, Array]:
    """Each field of records that the host wrote with a structured dtype of 4-byte values."""
    found = {}
    for name, (kind, offset, *_) in (dtype.fields or {}).items():
        words = records[:, offset // 4 : (offset + kind.itemsize) // 4]
        found[name] = words.view(kind.base).reshape(len(records), *kind.shape)
    return found


class Inputs(NamedTuple):
    """The device's view of the array."""

    tokens: Int32[Array, " tokens"]  # One that is still on the device is -1 - its row in the previous step.
    query_lens: Int32[Array, " rows"]  # New tokens.
    context_lens: Int32[Array, " rows"]  # Cached tokens.
    steps: Int32[Array, " rows"]  # Of a program that loops.
    samples: Int32[Array, " rows"]  # 1 if the token after the row's last is wanted.
    top_k: Int32[Array, " rows"]
    temperature: Float32[Array, " rows"]
    top_p: Float32[Array, " rows"]
    seeds: UInt32[Array, "rows 2"]
    page_table: Int32[Array, "rows pages"]
    records: Int32[Array, "rows words"]  # The fields above but `tokens`, as they lie in the array.
    history: Sampled

    @classmethod
    def unpack(cls, packed: Packed, shape: Shape) -> "Inputs":
        end = len(packed) - BURST * 2 * shape.rows
        records, history = packed[shape.tokens : end].reshape(shape.rows, -1), packed[end:].reshape(BURST, 2, -1)
        fields = columns(records, _row_dtype(records.shape[1] - _HEADER_WORDS))
        return cls(packed[: shape.tokens], **fields, records=records, history=history)

    @property
    def lengths(self) -> Int32[Array, " rows"]:
        return self.context_lens + self.query_lens

    def with_one_token_a_row(self) -> Packed:
        """The same rows in a decode step's layout, which is all that sampling needs."""
        return jnp.concatenate([jnp.zeros_like(self.query_lens), self.records.ravel(), self.history.ravel()])

    def next_decode_step(self, tokens: Int32[Array, " rows"], history: Sampled) -> Packed:
        is_context_len = jnp.arange(self.records.shape[1]) == (_row_dtype(0).names or ()).index("context_lens")
        records = jnp.where(is_context_len, self.lengths[:, None], self.records)
        return jnp.concatenate([tokens, records.ravel(), history.ravel()])


def packed_size(shape: Shape, table_width: int) -> int:
    return shape.tokens + shape.rows * (_HEADER_WORDS + table_width + 2 * BURST)


def pack(
    chunks: list[Chunk], shape: Shape, table_width: int, in_flight: Mapping[Sequence, int], steps: int
) -> np.ndarray:
    """`in_flight` gives the row in the previous step of each sequence whose last token the host has not seen."""
    packed = np.zeros(packed_size(shape, table_width), np.int32)
    rows, ids = _rows(packed, shape, table_width, len(chunks)), []
    for table, chunk in zip(rows["page_table"], chunks, strict=True):
        sequence = chunk.sequence
        ids += sequence.tokens[chunk.start : chunk.start + chunk.count] or [-1 - in_flight[sequence]]
        table[: len(sequence.pages)] = sequence.pages
    packed[: len(ids)] = ids
    requests = [chunk.sequence.request for chunk in chunks]
    rows["query_lens"] = [chunk.count for chunk in chunks]
    rows["context_lens"] = [chunk.start for chunk in chunks]
    rows["steps"] = steps
    rows["samples"] = [chunk.samples for chunk in chunks]
    rows["top_k"] = [request.sampling.top_k for request in requests]
    rows["temperature"] = [request.sampling.temperature for request in requests]
    rows["top_p"] = [request.sampling.top_p for request in requests]
    rows["seeds"] = [divmod(request.seed, 2**32) for request in requests]
    if shape.kind is Kind.DECODE and len(ids) > len(chunks):  # A short prompt has a row for each token.
        each = _rows(packed, shape, table_width, len(ids))
        each.view(np.int32)[:] = rows.view(np.int32).reshape(len(rows), -1).repeat(rows["query_lens"], 0).ravel()
        each["query_lens"] = 1
        each["context_lens"] = [chunk.start + i for chunk in chunks for i in range(chunk.count)]
        each["samples"] = 0
        each["samples"][list(sampling_rows(chunks, shape).values())] = 1
    return packed


def sampling_rows(chunks: list[Chunk], shape: Shape) -> dict[Sequence, int]:
    """The row of each sequence that samples."""
    ends = accumulate(chunk.count if shape.kind is Kind.DECODE else 1 for chunk in chunks)
    return {chunk.sequence: end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.samples}


def successor(packed: np.ndarray, shape: Shape, table_width: int, rows: int, steps: int) -> np.ndarray:
    """What `pack` gives that many decode steps later if the same rows go on in the same pages."""
    following = packed.copy()
    following[:rows] = -1 - np.arange(rows)
    _rows(following, shape, table_width, rows)["context_lens"] += steps
    return following


def _rows(packed: np.ndarray, shape: Shape, table_width: int, count: int) -> np.ndarray:
    return packed[shape.tokens :][: count * (_HEADER_WORDS + table_width)].view(_row_dtype(table_width))
