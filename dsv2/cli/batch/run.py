"""Every row is checked first, then run, and written as soon as the rows before it are."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import jax

from dsv2.cli.batch.results import Done, Results
from dsv2.cli.batch.rows import Row, Rows
from dsv2.cli.session import Session, as_fields, refusing_together
from dsv2.cli.terminal import notice, progress
from dsv2.engine.hosts import from_first_host
from dsv2.errors import Error
from dsv2.files import as_path
from dsv2.llm import LLM, Prepared

_MODEL_FILES = (
    *("*.safetensors", "config.json", "*_config.json", "tokenizer.json", "tiktoken.model", "*.jinja"),
    *("dsv2.json", "dsv2-save-*/*.*"),  # A save's manifest lists its weight files, whose names are random.
)
_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def run(session: Session, rows: Rows, flags: Mapping[str, Any]) -> int:
    """Gives the number of rows that have an error for a result."""
    output = flags["output"]
    if output is not None and jax.process_index():  # Every host runs every row, and the first writes the results.
        output = Path(os.devnull)
    model = _describe_model(session.name, flags)
    with refusing_together():
        results = Results(output, rows, model, resume=flags["resume"], overwrite=flags["overwrite"])
    with closing(results):
        [done] = from_first_host([results.done]) if jax.process_count() > 1 else [results.done]
        left = Left(session.llm, rows, done)
        runnable = left.check()
        if done:
            notice(f"{output} holds {len(done):,} results; {runnable + len(left.refused):,} rows are left.")
        elif not runnable:
            raise Error(f"No row of {rows.path} can be run.")
        results.begin()
        if runnable:
            _run_rows(session, left, results, runnable + len(left.refused))
        else:
            for row, error in left:
                results.write(row, {"error": str(error)})
    return len(left.refused)


class Left:
    """The rows that have no answer yet. Preparing them twice, to check and to run, is what keeps memory flat."""

    def __init__(self, llm: LLM, rows: Rows, done: Done) -> None:
        self._llm, self._rows, self._done = llm, rows, done
        self.refused: set[int] = set()  # Their places among the rows that are left.

    def __iter__(self) -> Iterator[tuple[Row, Prepared | Error]]:
        for index, row in enumerate(self._rows):
            if index not in self._done:
                try:
                    job = self._llm.prepare(row.request) if row.error is None else Error(row.error)
                except Error as error:
                    job = error
                yield row, job

    def check(self) -> int:
        """Reports what is wrong or odd, and gives the number of rows that can run."""
        if ignored := self._rows.ignored_keys():
            notice(f"{self._rows.path}: these are not settings, and are ignored: {ignored}.")
        runnable = endless = 0
        for place, (row, job) in enumerate(self):
            if isinstance(job, Error):
                self.refuse(place, row, job)
            else:
                runnable += 1
                endless += row.request.get("stop_tokens") == []
        if endless:  # Other tools' files use an empty list for "no further stop strings".
            notice(
                f"{self._rows.path}: {endless:,} {'row has' if endless == 1 else 'rows have'} an empty stop_tokens, "
                "which runs past the end of the text, to max_tokens. Leave it out to stop there."
            )
        return runnable

    def refuse(self, place: int, row: Row, error: Error) -> None:
        if place not in self.refused:
            self.refused.add(place)
            notice(f"{self._rows.path}, line {row.line}: {error}")


def _run_rows(session: Session, left: Left, results: Results, total: int) -> None:
    llm, unwritten = session.load(), deque[Row]()

    def jobs() -> Iterator[Prepared | Error]:
        for row, job in left:
            unwritten.append(row)
            yield job

    start, prompt_tokens, new_tokens = time.perf_counter() - llm.compile_seconds, 0, 0
    with closing(llm.results(jobs())) as outcomes, progress("prompts", total) as advance:
        for place, outcome in enumerate(outcomes):
            row = unwritten.popleft()
            if isinstance(outcome, Error):
                left.refuse(place, row, outcome)
                results.write(row, {"error": str(outcome)})
            else:
                choices = [as_fields(done) for done in outcome]
                results.write(row, choices[0] | ({"choices": choices} if len(choices) > 1 else {}))
                prompt_tokens += outcome[0].prompt_tokens
                new_tokens += sum(len(done.token_ids) for done in outcome)
            advance(1)
    seconds = time.perf_counter() - llm.compile_seconds - start
    notice(
        f"{total - len(left.refused):,} prompts of {prompt_tokens:,} tokens gave {new_tokens:,} new tokens in "
        f"{seconds:,.1f} s, {new_tokens / seconds:,.1f} tokens/s"
    )
    session.report()


def _describe_model(name: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """What `--resume` compares. Files count by their contents, since they may be moved, or replaced in place."""
    sources = {"model": name, "adapter": flags["adapter"]}
    described = {key: _digest(as_path(s)) if s and as_path(s).is_dir() else s for key, s in sources.items()}
    described |= {flag: flags.get(flag) for flag in ("dtype", "quantize", "cache_dtype")}
    return described | {flag: flags[flag] and _digest(as_path(flags[flag])) for flag in ("tokenizer", "chat_template")}


def _digest(place: Path) -> str:
    """Of a file, or of a checkpoint's files. One of more than a mebibyte is sampled at even steps."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in place.glob(pattern)) if place.is_dir() else [place]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{digest.hexdigest()[:16]}"
