"""What one step of the model works on: packed tokens of several sequences, and where their cache rows lie."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsv2.config import Config
from dsv2.model.cache import PAGE_SIZE
from dsv2.model.rope import rotation
from dsv2_kernels.routing import Route


@dataclass(frozen=True)
class PrefillPlan:
    """The static side of a prefill: each distinct plan is another compiled program."""

    route: Route
    query_bucket: int  # No sequence brings more new tokens than this.
    context_chunk: int  # Cached rows expanded at a time; 0 promises that nothing is cached.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """A prefill's new tokens lie back to back. A decode step (no plan) has one row for each sequence, even if empty."""

    query_lens: Int[Array, " batch"]
    context_lens: Int[Array, " batch"]
    page_table: Int[Array, "batch pages"]
    plan: PrefillPlan | None = field(default=None, metadata={"static": True})

    @property
    def query_starts(self) -> Int[Array, " batch"]:
        return jnp.cumsum(self.query_lens) - self.query_lens

    @property
    def route(self) -> Route:
        return Route.MQA if self.plan is None else self.plan.route

    def slots(self, sequences: Int[Array, "..."], positions: Int[Array, "..."]) -> Int[Array, "..."]:
        """The cache row of each position, and -1 for a position of -1 or one past the page table."""
        page = self.page_table.at[sequences, positions // PAGE_SIZE].get(
            mode="fill", fill_value=-1, wrap_negative_indices=False
        )
        return jnp.where(page < 0, -1, page * PAGE_SIZE + positions % PAGE_SIZE)


@dataclass(frozen=True)
class Rows:
    """What every layer needs to know about each row of a step, worked out once."""

    step: Step
    sequences: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]  # -1 for padding.
    slots: Int[Array, " tokens"]
    cos: Float[Array, "tokens pairs"]
    sin: Float[Array, "tokens pairs"]

    @classmethod
    def of(cls, step: Step, tokens: int, config: Config) -> "Rows":
        if step.plan is None:
            sequences, index = jnp.arange(tokens), jnp.where(step.query_lens > 0, 0, -1)
        else:
            sequences, index = locate(jnp.arange(tokens), step.query_lens)
        positions = jnp.where(index < 0, -1, step.context_lens[sequences] + index)
        return cls(step, sequences, positions, step.slots(sequences, positions), *rotation(config, positions))

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return self.positions >= 0


def locate(rows: Int[Array, " rows"], lengths: Int[Array, " batch"]) -> tuple[Array, Array]:
    """For sequences that lie back to back: each row's sequence, and its index there (-1 past the last one)."""
    ends = jnp.cumsum(lengths)
    sequences = jnp.minimum((rows[:, None] >= ends).sum(-1), len(lengths) - 1)
    return sequences, jnp.where(rows < ends[-1], rows - (ends - lengths)[sequences], -1)
