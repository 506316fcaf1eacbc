"""Measured thresholds: from which query length on the masked route beats the gather route."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dsv2_platforms import Device, Error

SEQUENCE_BUCKETS = (2048, 4096, 8192, 16384, 32768)  # Inclusive upper bounds.
_VERSION = 1
_MAX_FILE_BYTES = 1 << 20


def device_key(device: Device) -> str:
    """Which rows speak for a device. NVIDIA cards of one SM version run the same kernels and share their rows."""
    if device.real_sm is not None:
        return f"{device.platform} sm {device.real_sm} as {device.sm}"
    if device.sm is not None:
        return f"{device.platform} sm {device.sm}"
    return "cpu" if device.platform == "cpu" else f"{device.platform} {device.name}"


@dataclass(frozen=True)
class RouteRow:
    """The least query length at which masked MHA wins, in each of `SEQUENCE_BUCKETS`. None means never."""

    device: str
    heads: int
    least_query_lens: tuple[int | None, ...]

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise Error(f"device must be a string, not {self.device!r}")
        if not _is_count(self.heads):
            raise Error(f"heads must be a positive integer, not {self.heads!r}")
        if len(self.least_query_lens) != len(SEQUENCE_BUCKETS):
            raise Error(f"a row needs one query length for each of {SEQUENCE_BUCKETS}")
        for least in self.least_query_lens:
            if least is not None and not _is_count(least):
                raise Error(f"a query length must be a positive integer or null, not {least!r}")


@dataclass(frozen=True)
class RouteTable:
    rows: tuple[RouteRow, ...] = ()

    def __post_init__(self) -> None:
        for (device, heads), count in Counter((row.device, row.heads) for row in self.rows).items():
            if count > 1:
                raise Error(f"there are {count} rows for {heads} heads on {device}")

    def row(self, device: Device, heads: int) -> RouteRow | None:
        return next((row for row in self.rows if (row.device, row.heads) == (device_key(device), heads)), None)

    def least_query_len(self, device: Device, heads: int, sequence_len: int) -> int | None:
        """None means never: the row says so, there is no such row, or the sequence is past the last bucket."""
        if (row := self.row(device, heads)) is None:
            return None
        buckets = zip(SEQUENCE_BUCKETS, row.least_query_lens, strict=True)
        return next((least for bound, least in buckets if sequence_len <= bound), None)

    @classmethod
    def from_file(cls, path: str | Path) -> "RouteTable":
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise Error(f"cannot read the route table {path}: {error.strerror}") from error
        try:
            if len(content) > _MAX_FILE_BYTES:
                raise Error(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
            return cls(_parse_rows(json.loads(content)))  # From bytes, json detects UTF-16 and byte-order marks.
        except (Error, ValueError, RecursionError) as error:
            raise Error(f"{path} is not a route table: {error}") from error

    def to_file(self, path: str | Path) -> None:
        lines = ",\n".join(f"  {json.dumps(_format_row(row))}" for row in self.rows)
        try:
            Path(path).write_text(f'{{"version": {_VERSION}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write the route table {path}: {error.strerror}") from error


@cache
def shipped_table() -> RouteTable:
    return RouteTable.from_file(Path(__file__).with_name("measured.json"))


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _format_row(row: RouteRow) -> dict[str, Any]:
    least = dict(zip(SEQUENCE_BUCKETS, row.least_query_lens, strict=True))
    return {"device": row.device, "heads": row.heads, "least_query_len": least}


def _parse_rows(document: Any) -> tuple[RouteRow, ...]:
    if not isinstance(document, dict) or not isinstance(document.get("rows"), list):
        raise Error('it has no list of "rows"')
    if document.get("version") != _VERSION:
        raise Error(f"its version is {document.get('version')!r}, and this release reads version {_VERSION}")
    rows = []
    for number, entry in enumerate(document["rows"], 1):
        try:
            rows.append(_parse_row(entry))
        except Error as error:
            raise Error(f"row {number}: {error}") from error
    return tuple(rows)


def _parse_row(entry: Any) -> RouteRow:
    if not isinstance(entry, dict) or not isinstance(least := entry.get("least_query_len"), dict):
        raise Error('it has no "least_query_len" object')
    buckets = [str(bound) for bound in SEQUENCE_BUCKETS]
    if unknown := least.keys() - buckets:
        raise Error(f"{min(unknown)!r} is not one of the sequence lengths {', '.join(buckets)}")
    fields: dict[str, Any] = {name: entry.get(name) for name in ("device", "heads")}
    return RouteRow(**fields, least_query_lens=tuple(least.get(bucket) for bucket in buckets))
