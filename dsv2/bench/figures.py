"""A measured time beside the least time that the device could take, and the kernels' benchmarks in that form."""

import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module

from dsv2.bench import kernels
from dsv2.bench.measure import Ceilings, rested_seconds
from dsv2.errors import Error


@dataclass(frozen=True)
class Figure:
    name: str
    seconds: float
    flops: float
    bytes: float
    tokens: int | None = None  # Made or read in that time, for a whole model.

    def row(self, ceilings: Ceilings) -> dict[str, str | float | None]:
        floor = ceilings.floor(self.flops, self.bytes)
        return {
            "name": self.name,
            "seconds": self.seconds,
            "floor_seconds": floor,
            "share_of_floor": floor / self.seconds,
            "bound": "matmul" if ceilings.floor(self.flops, 0) == floor else "bandwidth",
            "flops": self.flops,
            "bytes": self.bytes,
            "tokens_per_second": None if self.tokens is None else self.tokens / self.seconds,
        }


def kernel_figures(operations: Sequence[str] = ()) -> Iterator[Figure]:
    """Times those operations, or all, through their entry points: whatever the registry selects is what is timed."""
    known = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
    if unknown := [name for name in operations if name not in known]:
        raise Error(f"there is no benchmark of {unknown[0]!r}; there are {', '.join(known)}")
    cases = (case for name in operations or known for case in import_module(f"{kernels.__name__}.{name}").cases())
    return (
        Figure(case.name, rested_seconds(case.function, *case.arguments()), case.flops, case.bytes) for case in cases
    )
