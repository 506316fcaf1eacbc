"""An operation: one specification and the candidates that may serve it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dsv2_platforms.candidate import Candidate, Target
from dsv2_platforms.devices import describe


@dataclass(frozen=True, eq=False)
class Operation[S]:
    name: str
    reference: Callable[..., Any]
    examples: Callable[[S], Sequence[tuple[Any, ...]]]
    signatures: tuple[S, ...]
    candidates: tuple[Candidate[S], ...]
    compare: Callable[..., str | None] | None = None

    def __call__(self, signature: S, *arrays: Any) -> Any:
        return self.candidates[-1].run(Target(describe()), signature, *arrays)
