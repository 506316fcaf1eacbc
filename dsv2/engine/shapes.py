"""The small fixed set of shapes that steps are padded to. Each is one compiled program."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

from dsv2.engine.scheduler import Batch, Kind, Limits
from dsv2.model import DECODE, Model, Plan, PrefillPlan, plan_prefill
from dsv2.model.sharding import tensor_size

WORKSPACE_BYTES = 2 << 30  # What the activations of a prefill step may take, if memory is not short.
BURST = 8  # The most decode steps between one upload and the next.

# An accelerator's sizes.
SHORT_PREFILL = 64  # A sparse model has none, since its prefill has a route to keep to.
DECODE_ROWS = (1, 8, 16, 32, 64, 128, 256)
PREFILL_TOKENS = (256, 1024, 4096, 8192, 16384)
UNCACHED_TOKENS = (512, 1536, 2048, 3072, 6144, 12288)  # Further ones, for the commonest and cheapest kind of program.


@dataclass(frozen=True)
class Shape:
    tokens: int
    rows: int  # Requests.
    plan: Plan  # Its `query_bucket` is the most tokens that one request may bring.

    @classmethod
    def decode(cls, rows: int) -> "Shape":
        return cls(rows, rows, DECODE)

    @property
    def kind(self) -> Kind:
        return Kind.PREFILL if isinstance(self.plan, PrefillPlan) else Kind.DECODE

    def covers(self, other: "Shape") -> bool:
        """Whether this shape's program can run a step that fits the other."""
        if self.kind is not other.kind or self.tokens < other.tokens or self.rows < other.rows:
            return False
        return self.plan.route == other.plan.route and bool(self.plan.context_chunk) >= bool(other.plan.context_chunk)

    def padding(self, other: "Shape") -> int:
        return self.tokens - other.tokens + self.rows - other.rows

    def smallest_cover(self, shapes: Collection["Shape"]) -> "Shape | None":
        if self in shapes:
            return self
        return min((shape for shape in shapes if shape.covers(self)), key=lambda s: s.padding(self), default=None)


@dataclass(frozen=True)
class Buckets:
    decode: tuple[int, ...]
    prefill: tuple[int, ...]
    uncached: tuple[int, ...]  # The sizes of a prefill with no cached context, which include the others.
    prefill_rows: int
    context_chunk: int  # The fewest cached rows worth expanding at a time.
    padding_budget: int  # Rows of padding that take about as long as compiling one more shape.
    burst: int
    short_prefill: int  # So few tokens are quicker through the decode program.
    score_rows: int  # Prompt tokens whose logits exist at one time.

    @classmethod
    def choose(cls, model: Model, on_cpu: bool, free: int, max_batch: int | None, step_tokens: int | None) -> "Buckets":
        """A CPU has few sizes, since its models are small and compiling is much of their time."""
        decode, prefill = ((1, 4, 16), (64, 256)) if on_cpu else (DECODE_ROWS, PREFILL_TOKENS)
        affordable = [size for size in prefill if size * activation_bytes(model) <= min(WORKSPACE_BYTES, free // 2)]
        max_batch, step_tokens = max_batch or decode[-1], step_tokens or max(affordable, default=prefill[0])
        # The masked route's mask grows with the number of rows, and four is the most that always fits.
        rows = 4 if model.config.indexer else 8 if on_cpu else 32
        uncached = prefill if on_cpu else sorted(prefill + UNCACHED_TOKENS)
        return cls(
            decode=(*(size for size in decode if size < max_batch), max_batch),
            prefill=(*(size for size in prefill if size < step_tokens), step_tokens),
            uncached=(*(size for size in uncached if size < step_tokens), step_tokens),
            prefill_rows=min(rows, max_batch),
            context_chunk=min(512 if on_cpu else 4096, 4 * step_tokens),
            padding_budget=2_000 if on_cpu else 2_000_000,
            burst=1 if on_cpu else BURST,
            short_prefill=0 if on_cpu or model.config.indexer else min(SHORT_PREFILL, max_batch),
            score_rows=64 if on_cpu else 256,
        )

    @property
    def limits(self) -> Limits:
        return Limits(self.decode[-1], self.prefill[-1], self.prefill_rows, self.burst)

    def decode_shape(self, requests: int) -> Shape:
        return Shape.decode(next((size for size in self.decode if size >= requests), self.decode[-1]))

    def short_shapes(self) -> list[Shape]:
        """Those of the decode steps that serve short prefills, with repeats."""
        return [self.decode_shape(tokens + 1) for tokens in range(self.short_prefill)]

    def short_prefill_as_decode(self, batch: Batch) -> Batch | None:
        """A short prefill as a decode step, with a row for each token. None for any other batch.

        The rows of one request share its pages, and a layer writes all its new rows before any of them attends.
        """
        chunks = batch.chunks
        if batch.kind is Kind.DECODE or sum(chunk.count for chunk in chunks) > self.short_prefill:
            return None
        if any(chunk.scored for chunk in chunks):
            return None
        return Batch(Kind.DECODE, chunks, batch.copies)

    def shape(self, model: Model, batch: Batch) -> Shape:
        chunks = batch.chunks
        total = sum(chunk.count for chunk in chunks)
        if batch.kind is Kind.DECODE:
            return self.decode_shape(total)
        return self._prefill_shape(
            model,
            total=total,
            requests=len(chunks),
            query_len=max(chunk.count for chunk in chunks),
            sequence_len=max(chunk.start + chunk.count for chunk in chunks),
            cached=any(chunk.start for chunk in chunks),
        )

    def every_shape(self, model: Model, context: int) -> Iterator[Shape]:
        """With repeats. A sparse model's route turns on the real lengths, so those are tried around every edge."""
        yield from map(self.decode_shape, self.decode)
        edges = {context}
        if indexer := model.config.indexer:
            steps = (indexer.topk, *self.uncached, *(2**i for i in range(24)))
            edges |= {edge + past for edge in steps for past in (0, 1)}
        lengths = sorted(length for length in edges if length <= context)
        for smaller, tokens in pairwise((0, *self.uncached)):
            if smaller >= context * self.prefill_rows:
                break
            for query_len in sorted({min(length, tokens) for length in lengths}):
                if query_len > smaller:
                    yield self._prefill_shape(model, tokens, 1, query_len, query_len, False)
                yield self._prefill_shape(model, tokens, 2, query_len, query_len, False)
                for sequence_len in (length for length in lengths if length >= query_len):
                    yield self._prefill_shape(model, tokens, 2, query_len, sequence_len, True)

    def _prefill_shape(
        self, model: Model, total: int, requests: int, query_len: int, sequence_len: int, cached: bool
    ) -> Shape:
        tokens = next(size for size in (self.prefill if cached else self.uncached) if size >= total)
        # One long prompt by itself is worth its own program: that is the only call that cuDNN can serve.
        rows = 1 if requests == 1 and not cached and tokens >= 4096 else self.prefill_rows
        chunk = max(self.context_chunk, tokens) if cached else 0
        plan = plan_prefill(
            model, batch=rows, query_bucket=tokens, context_chunk=chunk, query_len=query_len, sequence_len=sequence_len
        )
        return Shape(tokens, rows, plan)


def activation_bytes(model: Model) -> int:
    """A generous estimate of what one token of a prefill takes on one device."""
    config = model.config
    head = 2 * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    split = config.num_attention_heads * head + 2 * config.intermediate_size
    tensor = tensor_size(model.mesh)
    return model.dtype.itemsize * (split // tensor + 2 * config.router.top_k * config.hidden_size)
