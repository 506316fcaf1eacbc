"""The two files of `dsv2 generate --input`: rows of prompts in, a line of JSON for each row out."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dsv2.cli.terminal import show
from dsv2.engine.sampling import Settings
from dsv2.errors import Error
from dsv2.files import read_text

_ECHOED = ("id", "prompt", "messages")


@dataclass(frozen=True)
class Row:
    line: int
    echo: dict[str, Any]  # What its result repeats, for the reader and for --resume.
    request: dict[str, Any]
    error: str | None = None


def as_conversation(text: str, system: str | None) -> list[dict[str, str]]:
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": text}]


class Rows:
    """A file of prompts. It is JSON Lines if its name says so or any of its first rows is a prompt in JSON."""

    def __init__(self, path: Path, *, chat: bool = False, system: str | None = None) -> None:
        self.path, self._chat, self._system = path, chat, system
        self._text = read_text(path)
        first = [text for _, (_, text) in zip(range(20), self._lines(), strict=False)]
        if not first:
            raise Error(f"{path} holds no prompts.")
        parsed = [_parse(text) for text in first]
        found = any(isinstance(row, dict) and ("prompt" in row or "messages" in row) for row in parsed)
        objects = all(isinstance(row, dict) for row in parsed)
        self._is_json = found or objects or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if first[0].strip() in ("[", "{") or (self._is_json and len(first) == 1 and isinstance(parsed[0], list)):
            raise Error(f"{path} is one JSON document. Write one object on each line, as `jq -c '.[]'` does.")

    def __iter__(self) -> Iterator[Row]:
        for line, text in self._lines():
            value = _parse(text) if self._is_json else {"prompt": text.rstrip()}
            if not isinstance(value, dict):
                problem = f"Not valid JSON ({value})." if isinstance(value, Exception) else "Not a JSON object."
                yield Row(line, {}, {}, problem)
                continue
            request = {key: value[key] for key in ("prompt", "messages", *Settings.__annotations__) if key in value}
            if (
                self._chat
                and (prompt := request.get("prompt"))
                and isinstance(prompt, str)
                and not value.get("messages")
            ):
                request |= {"prompt": None, "messages": as_conversation(prompt, self._system)}
            yield Row(line, {key: value[key] for key in _ECHOED if key in value}, request)

    def _lines(self) -> Iterator[tuple[int, str]]:
        start, line = 0, 1
        while start < len(self._text):
            end = found if (found := self._text.find("\n", start)) >= 0 else len(self._text)
            # Files that were joined with `cat` keep their byte-order marks.
            if (text := self._text[start:end].removeprefix("\ufeff")).strip():
                yield line, text
            start, line = end + 1, line + 1


def _parse(text: str | bytes) -> Any:
    """The value, or the exception."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        return ValueError(f"{error.msg} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return error


class Results:
    """Results are appended whole and in the rows' order, so a killed run leaves a prefix and at most one torn line."""

    def __init__(self, path: Path | None, rows: Rows, *, resume: bool, overwrite: bool) -> None:
        self.path, self.done = path, 0
        self._keep: int | None = None
        self._file: BinaryIO | None = None
        if path is None:
            return
        if path.exists() and path.samefile(rows.path):
            raise Error(f"--output {path} is the input file.")
        try:
            self._file = path.open("a+b" if path.is_file() else "ab", buffering=0)
        except OSError as error:
            raise Error(f"Cannot write {path}: {error.strerror}.") from None
        if not path.is_file():  # A pipe or a device holds no results.
            return
        try:
            _lock(self._file, path)
            if path.stat().st_size and not (resume or overwrite):
                raise Error(f"{path} already holds results. Add --resume to go on from them, or --overwrite.")
            self._keep = self._check_done(path, rows) if resume else 0
        except Error:
            self.close()
            raise

    def write(self, row: Row, result: dict[str, Any]) -> None:
        text = json.dumps({"line": row.line, **row.echo, **result}, ensure_ascii=False)
        data = memoryview(text.encode(errors="backslashreplace") + b"\n")  # JSON spells a lone surrogate that way too.
        if self._file is None:
            return show(str(data, "utf-8"), end="")
        try:
            if self._keep is not None:  # What is to be replaced stays until there is something to replace it with.
                self._file.truncate(self._keep)
                self._keep = None
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise Error(f"Cannot write {self.path}: {error.strerror}. Go on later with --resume.") from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _check_done(self, path: Path, rows: Rows) -> int:
        """Counts the results that are there, and gives their size in bytes."""
        expected, size = iter(rows), 0
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n") and (text.startswith(start := b'{"line": ') or start.startswith(text)):
                    break  # Torn by a kill: this row is run again.
                result, row = _parse(text), next(expected, None)
                if not isinstance(result, dict) or "line" not in result:
                    raise Error(
                        f"{path}, line {number}: this is not a result of dsv2 generate, so it cannot be resumed."
                    )
                echo = {key: result[key] for key in _ECHOED if key in result}
                # A row that was refused may have been mended since; its place is still taken.
                if row is None or ("error" not in result and json.dumps(echo) != json.dumps(row.echo)):
                    raise Error(f"{path}, line {number}: this result is not for row {number} of {rows.path}.")
                self.done, size = number, size + len(text)
        return size


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error(f"Another run is writing {path}.") from None
    except OSError:  # Some network file systems have no locks.
        return
