"""Where a layer's values are captured and edited, even those of a mixture of experts inside a user's wrapper."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from dsv2.errors import Error
from dsv2.model.capture import Recorder
from dsv2.model.edits import Edit
from dsv2.model.step import TokenLayout

ROUTER_NAMES = ("router_logits", "experts", "expert_weights")


@dataclass(frozen=True)
class Tap:
    """For one call of one layer."""

    layout: TokenLayout
    record: Recorder
    edits: Sequence[Edit]

    def __call__(self, name: str, rows: Array) -> Array:
        """The rows after any edits, which is also how they are captured."""
        for edit in self.edits:
            if edit.name == name:
                rows = edit(rows, self.layout)
        self.record(name, lambda: rows)
        return rows

    def changes(self, *names: str) -> bool:
        return any(edit.name in names for edit in self.edits)

    @property
    def wants_the_router(self) -> bool:
        return self.changes(*ROUTER_NAMES) or any(map(self.record.wants, ROUTER_NAMES))


@dataclass
class _Offer:
    tap: Tap
    trace: Any
    taken: bool = False


_offer: ContextVar[_Offer | None] = ContextVar("dsv2_tap", default=None)


@contextmanager
def offered(tap: Tap, *, must_be_taken: bool) -> Iterator[None]:
    """A wrapper passes only the rows on to the mixture that it wraps, so the tap has to go around it."""
    token = _offer.set(offer := _Offer(tap, get_opaque_trace_state()))
    try:
        yield
    finally:
        _offer.reset(token)
    if must_be_taken and not offer.taken:
        raise _out_of_reach()


def take_offered(rows: int) -> Tap | None:
    if (offer := _offer.get()) is None:
        return None
    if offer.taken or rows != len(offer.tap.layout.positions) or offer.trace != get_opaque_trace_state():
        raise _out_of_reach()
    offer.taken = True
    return offer.tap


def _out_of_reach() -> Error:
    return Error(
        "a router's values can be captured, edited or balanced only if the module that replaces its layer's mlp calls "
        "the mixture exactly once, on all the rows, and outside any jit, vmap or checkpoint of its own"
    )
