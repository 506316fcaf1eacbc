"""Typed access to a JSON object, for which `null` and absent mean the same, as do 40 and 40.0."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dsv2.errors import Error


@dataclass(frozen=True)
class Fields:
    """A key with no default is required. Errors name the key and its value."""

    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise Error(f"{key} is missing.")
        return default

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if not (is_number(value) and value == int(value) and least <= value <= most):
            raise Error(f"{key} must be a whole number from {least} to {most:,}, not {value!r}.")
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        if not (is_number(value) and (value > 0 or (zero and value == 0))):
            raise Error(f"{key} must be {'zero or ' if zero else ''}a positive number, not {value!r}.")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise Error(f"{key} must be true or false, not {value!r}.")
        return value

    def choice(self, key: str, supported: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            raise Error(f"{key} {value!r} is not supported. Supported: {', '.join(map(repr, supported))}.")
        return value

    def table(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise Error(f"{key} must be an object, not {value!r}.")
        return Fields(value)

    def per_layer(self, key: str, layers: int, meanings: Mapping[str, bool]) -> tuple[bool, ...]:
        """One of `meanings` for each layer. Entries past the last layer are for multi-token prediction."""
        names = self.get(key)
        if not isinstance(names, Sequence) or len(names) < layers:
            raise Error(f"{key} must list all {layers} layers.")
        return tuple(meanings[Fields({key: name}).choice(key, list(meanings))] for name in names[:layers])


def is_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63
