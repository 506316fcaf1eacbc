"""Forcing, forbidding and adding candidates.

The choices live in a context that `jax.jit` keys its caches on, so they take effect on functions already compiled.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import jax

from dsv2_platforms.candidate import Candidate
from dsv2_platforms.devices import Device, describe
from dsv2_platforms.errors import Error
from dsv2_platforms.specification import Specification

DECLARED: WeakValueDictionary[str, Specification[Any]] = WeakValueDictionary()


@dataclass(frozen=True)
class Rule:
    operation: str | None  # None is every operation that has the candidate
    candidate: str
    forbid: bool


@dataclass(frozen=True)
class Assumption:
    """A device that is only described: nothing is launched on it, and nothing is remembered."""

    device: Device
    interpret: bool
    build: bool


@dataclass(frozen=True)
class Choices:
    rules: tuple[Rule, ...] = ()  # Later ones win.
    added: tuple[tuple[str, Candidate[Any]], ...] = ()
    assumption: Assumption | None = None
    watchers: tuple[Any, ...] = ()

    def candidates(self, operation: Specification[Any]) -> tuple[Candidate[Any], ...]:
        """Best first. The user's own come before the operation's, and their latest under a name replaces the rest."""
        own = {candidate.name: candidate for name, candidate in self.added if name == operation.name}
        return (*reversed(own.values()), *operation.candidates)

    def ruling(self, operation: Specification[Any]) -> tuple[str | None, set[str]]:
        """The name that is forced for an operation, and those that are forbidden."""
        names = {candidate.name for candidate in self.candidates(operation)}
        forced: str | None = None
        forbidden: set[str] = set()
        for rule in self.rules:
            # A rule for all operations is about the forward kernels. It must not leave a gradient with no candidate.
            away_from_portable = (rule.candidate == operation.portable.name) == rule.forbid
            if operation.is_backward and rule.operation is None and away_from_portable:
                continue
            if rule.operation in (None, operation.name) and rule.candidate in names:
                if rule.forbid:
                    forbidden.add(rule.candidate)
                    forced = None if forced == rule.candidate else forced
                else:
                    forbidden.discard(rule.candidate)
                    forced = rule.candidate
        return forced, forbidden


context = jax.make_user_context(Choices())


def _operation(name: str, origin: str) -> Specification[Any]:
    if name not in DECLARED:
        raise Error(f"{origin}: there is no operation {name!r}. The operations are {', '.join(sorted(DECLARED))}.")
    return DECLARED[name]


def _parse(text: str, choices: Choices, origin: str) -> tuple[Rule, ...]:
    if not isinstance(text, str):
        raise Error(f"{origin}: expected text such as 'mla_prefill=xla,-cuda', not {text!r}.")
    rules = []
    for item in filter(None, map(str.strip, text.split(","))):
        if not (match := re.fullmatch(r"(?:(\w+)\s*=\s*)?(-?)(\w+)", item)):
            raise Error(f"{origin}: {item!r} is none of NAME, -NAME, OPERATION=NAME and OPERATION=-NAME.")
        rule = Rule(match[1], match[3], forbid=bool(match[2]))
        operations = [_operation(rule.operation, origin)] if rule.operation else list(DECLARED.values())
        names = {candidate.name for operation in operations for candidate in choices.candidates(operation)}
        if rule.candidate not in names:
            raise Error(
                f"{origin}: there is no candidate {rule.candidate!r} for {rule.operation or 'any operation'}. "
                f"The candidates are {', '.join(sorted(names))}."
            )
        rules.append(rule)
    return tuple(rules)


def _extended(choices: Choices, rules: str, candidates: Mapping[str, Candidate[Any]] | None) -> Choices:
    for name, candidate in (candidates or {}).items():
        taken = [declared.name for declared in _operation(name, "kernel choice").candidates]
        if not isinstance(candidate, Candidate) or candidate.name in taken:
            raise Error(f"kernel choice: {name} takes a Candidate whose name is none of {', '.join(taken)}.")
    choices = replace(choices, added=(*choices.added, *(candidates or {}).items()))
    return replace(choices, rules=choices.rules + _parse(rules, choices, "kernel choice"))


def current_choice() -> Choices:
    """This thread's choices, on top of those in DSV2_KERNELS. Whoever keeps compiled programs keys them on this."""
    choices = context.value
    if not (text := os.environ.get("DSV2_KERNELS")):
        return choices
    return replace(choices, rules=_parse(text, choices, "DSV2_KERNELS") + choices.rules)


@contextmanager
def use_kernels(rules: str = "", *, candidates: Mapping[str, Candidate[Any]] | None = None) -> Iterator[None]:
    """Forces, forbids or adds kernels within a block, in this thread.

    `rules` is a comma-separated list: `mla_prefill=cudnn` forces a candidate, `experts=-cuda` forbids one, and `xla`
    or `-cuda` does so for every operation that has it. `candidates` maps operations' names to candidates of your own,
    which are tried first and pass the same gate.
    """
    with context(_extended(context.value, rules, candidates)):
        yield


def set_kernels(rules: str = "", *, candidates: Mapping[str, Candidate[Any]] | None = None) -> None:
    """Like `use_kernels`, for the whole process. It replaces the previous call's choices."""
    context.set_global(_extended(Choices(), rules, candidates))


@contextmanager
def assume_device(device: Any, *, interpret: bool = False, build: bool = False) -> Iterator[None]:
    """Selects for a description, or a compile-only JAX device, without launching anything.

    This is for lowering and compiling ahead of time or, with `interpret`, for running Pallas kernels in their
    interpreters. With `build`, custom calls are built and loaded under private names, which compiling needs.
    """
    with context(replace(context.value, assumption=Assumption(describe(device), interpret, build))):
        yield
