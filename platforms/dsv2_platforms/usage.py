"""Which candidates went into the programs that were lowered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from dsv2_platforms import choices


@dataclass(frozen=True)
class Served:
    operation: str
    signature: Any
    candidate: str
    platform: str


@dataclass(frozen=True, eq=False)
class _Watcher:
    seen: list[Served] = field(default_factory=list)


_everything = _Watcher()


def record(served: Served, watchers: tuple[_Watcher, ...]) -> None:
    for watcher in (_everything, *watchers):
        if served not in watcher.seen:
            watcher.seen.append(served)


def kernels_used() -> dict[str, list[str]]:
    """For each operation, the candidates in the programs that this process has lowered so far."""
    used: dict[str, dict[str, None]] = {}
    for served in _everything.seen:
        used.setdefault(served.operation, {})[served.candidate] = None
    return {operation: list(names) for operation, names in used.items()}


@contextmanager
def watch_kernels() -> Iterator[list[Served]]:
    """Lists what serves the calls traced within a block. Functions are traced anew in it, so that none is missed."""
    watcher, outer = _Watcher(), choices.context.value
    with choices.context(replace(outer, watchers=(*outer.watchers, watcher))):
        yield watcher.seen
