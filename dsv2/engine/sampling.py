"""How one answer is drawn and where it ends."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypedDict

from dsv2.errors import Error

MAX_TOKENS = 256


class Settings(TypedDict, total=False):
    """What a caller may set. A setting that is left out or None keeps its default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_tokens: Iterable[int] | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = MAX_TOKENS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()

    def updated(self, settings: Mapping[str, Any], vocabulary: int) -> "Sampling":
        """With a caller's settings, each of them checked."""
        checked: dict[str, Any] = {}
        for name, value in settings.items():
            if name not in Settings.__annotations__:
                raise Error(f"There is no setting {name!r}. The settings are {', '.join(Settings.__annotations__)}.")
            if value is not None:
                checked[name] = _check(name, value, vocabulary)
        return replace(self, **checked) if checked else self


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def _check(name: str, value: Any, vocabulary: int) -> Any:
    def require(holds: bool, what: str) -> None:
        if not holds:
            raise Error(f"{name} must be {what}, not {value!r:.80}.")

    number = isinstance(value, Real) and not isinstance(value, bool)
    whole = number and abs(value) != math.inf and value % 1 == 0  # JSON writers spell 40 as 40.0 too.
    match name:
        case "max_tokens":
            require(whole and value >= 1, "a whole number, at least 1")
        case "top_k":
            require(whole and value >= 0, "a whole number, at least 0")
            return min(int(value), vocabulary)
        case "seed":
            require(whole and 0 <= value < 2**64, "a whole number from 0 to 2**64 - 1")
        case "temperature":
            require(number and 0 <= value <= 1e6, "a number from 0 to 1e6")
            return float(value) if value >= 1e-6 else 0.0  # Below that, the scaled logits could overflow.
        case "top_p":
            require(number and 0 < value <= 1, "a number above 0 and at most 1")
            return float(value)
        case "stop":
            texts = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
            require(all(isinstance(text, str) and text for text in texts), "a non-empty string or a list of them")
            return texts
        case "stop_tokens":
            ids = tuple(value) if isinstance(value, Iterable) else (value,)
            require(all(is_integer(i) and 0 <= i < vocabulary for i in ids), f"token ids from 0 to {vocabulary - 1}")
            return frozenset(map(int, ids))
    return int(value)
