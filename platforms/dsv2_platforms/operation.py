"""An operation: one specification, and the candidates that may serve it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dsv2_platforms import choices, dispatch
from dsv2_platforms.candidate import Candidate, Requires
from dsv2_platforms.devices import describe
from dsv2_platforms.errors import Error
from dsv2_platforms.selection import Selection


@dataclass(frozen=True, eq=False, repr=False)
class Operation[S]:
    """S is the signature: a frozen dataclass of all that is static in a call. Each signature is probed separately."""

    name: str
    reference: Callable[..., Any]  # reference(signature, *arrays), in plain jax.numpy
    examples: Callable[[S], Sequence[tuple[Any, ...]]]  # small inputs that reach the kernels' edge tiles
    signatures: tuple[S, ...]  # those of real models, for the doctor and the tests
    candidates: tuple[Candidate[S], ...]  # best first; the last is portable, and gives the derivatives
    compare: Callable[..., str | None] | None = None  # compare(signature, arrays, got, want) -> the fault or None

    def __post_init__(self) -> None:
        names = [candidate.name for candidate in self.candidates]
        if len(set(names)) != len(names):
            raise Error(f"The candidates of {self.name} need distinct names, not {', '.join(names)}.")
        if not names or self.candidates[-1].requires != Requires():
            raise Error(f"The last candidate of {self.name} must be portable: it may require nothing.")
        choices.DECLARED[self.name] = self

    def __repr__(self) -> str:
        return f"Operation({self.name})"

    def __call__(self, signature: S, *arrays: Any) -> Any:
        """Computes the operation with the best candidate that is registered where the computation runs."""
        return dispatch.call(self, signature, arrays)

    def select(self, signature: S, device: Any = None, *, across_hosts: bool = False) -> Selection:
        """Which candidate serves this signature on a device, by default the current one, and why the others do not."""
        chosen = choices.current_choice()
        device = chosen.assumption.device if chosen.assumption else describe(device)
        return Selection(self, signature, device, chosen, across_hosts)


def declared_operations(package: str) -> list[Operation[Any]]:
    """The operations that an imported package declares, by name."""
    found = [each for each in choices.DECLARED.values() if each.examples.__module__.partition(".")[0] == package]
    return sorted(found, key=lambda operation: operation.name)
