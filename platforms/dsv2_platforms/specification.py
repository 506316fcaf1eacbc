"""What an operation computes, and the candidates that may serve it. `Operation` adds the means to call it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dsv2_platforms.buffers import run_on_own_buffers
from dsv2_platforms.candidate import Candidate, Requires
from dsv2_platforms.errors import Error


@dataclass(frozen=True)
class Backward[S]:
    """An operation's reverse mode. It calls another operation, whose candidates pass the gate as any do."""

    forward: Callable[..., tuple[Any, Any]]  # forward(signature, *arrays) -> the results, all floats, and what to save
    # pull(signature, arrays, saved, cotangents, wanted) -> a gradient for each of the arrays, or None for zeros.
    # `wanted` says for each whether anything will read its gradient.
    pull: Callable[[S, tuple[Any, ...], Any, Any, tuple[bool, ...]], Sequence[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Specification[S]:
    """S is the signature: a frozen dataclass of all that is static in a call. Each signature is probed separately."""

    name: str
    reference: Callable[..., Any]  # reference(signature, *arrays), in plain jax.numpy
    examples: Callable[[S], Sequence[tuple[Any, ...]]]  # small inputs that reach the kernels' edge tiles
    signatures: tuple[S, ...]  # those of real models, for the doctor and the tests
    candidates: tuple[Candidate[S], ...]  # best first; the last is portable, and gives the derivatives
    compare: Callable[..., str | None] | None = None  # compare(signature, arrays, got, want) -> the fault or None
    backward: Backward[S] | None = None  # for first derivatives in reverse mode, in place of the portable candidate's
    is_backward: bool = False  # whether this is what another operation's `backward` calls

    def __post_init__(self) -> None:
        names = [candidate.name for candidate in self.candidates]
        if len(set(names)) != len(names):
            raise Error(f"The candidates of {self.name} need distinct names, not {', '.join(names)}.")
        if not names or self.portable.requires != Requires():
            raise Error(f"The last candidate of {self.name} must be portable: it may require nothing.")

    def __repr__(self) -> str:
        return f"Operation({self.name})"

    @property
    def portable(self) -> Candidate[S]:
        return self.candidates[-1]

    def examples_for(self, candidate: Candidate[S]) -> Callable[[S], Sequence[tuple[Any, ...]]]:
        return candidate.examples or self.examples

    def runner(self, candidate: Candidate[S]) -> Callable[..., Any]:
        """The candidate's `run`, as both a probe and a real call use it. Plain XLA is left free to fuse."""
        return candidate.run if candidate is self.portable else partial(run_on_own_buffers, candidate.run)
