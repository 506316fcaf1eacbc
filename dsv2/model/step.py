"""What one step of the model works on: packed tokens of several sequences, and where their cache rows lie."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsv2.config import Config
from dsv2.model.cache import PAGE_SIZE
from dsv2.model.packing import Packing
from dsv2.model.rope import rotation
from dsv2_kernels import Spans
from dsv2_kernels.routing import Route


@dataclass(frozen=True)
class PrefillPlan:
    """The static side of a prefill, whose new tokens lie back to back. Each distinct plan is another program."""

    route: Route
    query_bucket: int  # No sequence brings more new tokens than this.
    context_chunk: int  # Cached rows expanded at a time; 0 promises that nothing is cached.


@dataclass(frozen=True)
class DecodePlan:
    """The static side of a decode step, which has a row for each sequence, even an empty one."""

    route: ClassVar[Route] = Route.MQA
    query_bucket: ClassVar[int] = 1
    context_chunk: ClassVar[int] = 0


DECODE = DecodePlan()

type Plan = PrefillPlan | DecodePlan


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """Each sequence's new and cached tokens, its pages, and the plan that says what kind of step this is."""

    query_lens: Int[Array, " batch"]
    context_lens: Int[Array, " batch"]
    page_table: Int[Array, "batch pages"]
    plan: Plan = field(default=DECODE, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "plan", self.plan or DECODE)  # Callers may spell it None.

    @property
    def is_decode(self) -> bool:
        return isinstance(self.plan, DecodePlan)

    @property
    def query_starts(self) -> Int[Array, " batch"]:
        return jnp.cumsum(self.query_lens) - self.query_lens

    @property
    def own_spans(self) -> Spans:
        """Of the new tokens among themselves."""
        starts, lens = self.query_starts, self.query_lens
        return Spans(starts, lens, starts, lens, jnp.zeros_like(lens))

    @property
    def route(self) -> Route:
        return self.plan.route

    def slots(self, sequences: Int[Array, "..."], positions: Int[Array, "..."]) -> Int[Array, "..."]:
        """The cache row of each position, and -1 for a position of -1 or one past the page table."""
        page = self.page_table.at[sequences, positions // PAGE_SIZE].get(
            mode="fill", fill_value=-1, wrap_negative_indices=False
        )
        return jnp.where(page < 0, -1, page * PAGE_SIZE + positions % PAGE_SIZE)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cells:
    """Where each token of a step lies in the caller's [batch, length], by which edits name it."""

    rows: Int[Array, " tokens"]
    columns: Int[Array, " tokens"]
    batch: int = field(metadata={"static": True})
    length: int | None = field(metadata={"static": True})  # None in generation, where sequences grow.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenLayout:
    """What every layer needs to know about each row of a step, worked out once."""

    step: Step
    sequences: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]  # -1 for padding.
    slots: Int[Array, " tokens"]
    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]
    packing: Packing | None = None  # Set if padding may lie between the sequences' rows.
    document_starts: Int[Array, " tokens"] | None = None  # The first position that each token may see, if not 0.
    cells: Cells | None = None  # The engine has none: its batches are not a caller's.
    # The engine compiles layers apart, and so works these out ahead for them.
    spans: Spans | None = None  # `step.own_spans`
    routed: Bool[Array, " tokens"] | None = None  # The rows that choose experts: the live ones, or fewer.

    @classmethod
    def of(cls, step: Step, tokens: int, config: Config) -> "TokenLayout":
        if step.is_decode:
            sequences, index = jnp.arange(tokens), jnp.where(step.query_lens > 0, 0, -1)
        else:
            sequences, index = locate(jnp.arange(tokens), step.query_lens)
        positions = jnp.where(index < 0, -1, step.context_lens[sequences] + index)
        return cls(step, sequences, positions, step.slots(sequences, positions), *rotation(config, positions))

    @classmethod
    def padded(
        cls, step: Step, real: Bool[Array, "batch length"], config: Config, starts: Array | None = None
    ) -> "TokenLayout":
        """For rows that are a flattened [batch, length]. `starts` is true at the first token of each document."""
        sequences = jnp.arange(real.size) // real.shape[1]
        positions = jnp.where(real, step.context_lens[:, None] + jnp.cumsum(real, axis=1) - 1, -1)
        first = None if starts is None else jax.lax.cummax(jnp.where(starts, positions, 0), axis=1).ravel()
        positions = positions.ravel()
        cos, sin = rotation(config, positions if first is None else positions - first)
        return cls(step, sequences, positions, step.slots(sequences, positions), cos, sin, Packing(real), first)

    def pack(self, rows: Array) -> Array:
        """The sequences back to back, as the operations that mix tokens take them."""
        return rows if self.packing is None else self.packing.pack(rows)

    def unpack(self, packed: Array) -> Array:
        return packed if self.packing is None else self.packing.unpack(packed)

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return self.positions >= 0


def locate(rows: Int[Array, " rows"], lengths: Int[Array, " batch"]) -> tuple[Array, Array]:
    """For sequences that lie back to back: each row's sequence, and its index there (-1 past the last one)."""
    ends = jnp.cumsum(lengths)
    sequences = jnp.minimum((rows[:, None] >= ends).sum(-1), len(lengths) - 1)
    return sequences, jnp.where(rows < ends[-1], rows - (ends - lengths)[sequences], -1)
