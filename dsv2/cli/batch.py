"""`dsv2 generate --input`: every row is checked first, then run, and written as soon as the rows before it are."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from dsv2.cli.rows import Results, Row, Rows
from dsv2.cli.session import Session
from dsv2.cli.terminal import notice, progress
from dsv2.engine.answer import Answer
from dsv2.engine.hosts import from_every_host
from dsv2.engine.sampling import Sampling
from dsv2.engine.sizing import Demand
from dsv2.errors import Error


def run(session: Session, sampling: Sampling, rows: Rows, results: Results, max_batch: int | None) -> int:
    """Gives the number of rows that were refused."""
    skipped = from_every_host(results.done, session.mesh)[0]
    refused: set[int] = set()  # Their lines.
    room = session.intake.context

    def outcomes() -> Iterator[tuple[Row, Answer | str]]:
        """Tokenising twice, to check and to run, is what keeps memory flat."""
        for row in islice(rows, skipped, None):
            try:
                outcome = row.error or session.intake.answer(row.request, sampling)
            except Error as error:
                outcome = str(error)
            if isinstance(outcome, Answer) and outcome.prompt_tokens > room:
                outcome = f"The prompt has {outcome.prompt_tokens:,} tokens, but the free memory holds only {room:,}."
            yield row, outcome

    def checked() -> Iterator[Answer]:
        for row, outcome in outcomes():
            if isinstance(outcome, Answer):
                yield outcome
            elif row.line not in refused:
                refused.add(row.line)
                notice(f"{rows.path}, line {row.line}: {outcome}")

    demand = Demand.of(checked())
    if skipped:
        notice(f"{results.path} holds {skipped:,} results; {demand.requests + len(refused):,} rows are left.")
    if refused and not demand.requests and not skipped:
        raise Error(f"No row of {rows.path} can be run.")
    engine = session.engine(max_batch) if demand.requests else None
    if engine is not None and 0 < (fitting := engine.longest_prompt()) < demand.longest_prompt:
        room = fitting  # Known only now that the weights are in place.
        demand = Demand.of(checked())

    unwritten: deque[tuple[Row, Answer | str]] = deque()

    def answers() -> Iterator[Answer]:
        for row, outcome in outcomes():
            unwritten.append((row, outcome))
            if isinstance(outcome, Answer):
                yield outcome

    def write_ready() -> None:
        while unwritten and (isinstance(outcome := unwritten[0][1], str) or outcome.finish_reason):
            results.write(unwritten.popleft()[0], {"error": outcome} if isinstance(outcome, str) else _result(outcome))

    if engine is None or not demand.requests:
        unwritten.extend(outcomes())
        write_ready()
        return len(refused)

    start, prompt_tokens, new_tokens = time.perf_counter(), 0, 0
    with closing(engine.run(answers(), demand)) as steps, progress("prompts", demand.requests) as advance:
        for grown in steps:
            ended = [answer for answer in grown if answer.finish_reason]
            prompt_tokens += sum(answer.prompt_tokens for answer in ended)
            new_tokens += sum(len(answer.pieces) for answer in ended)
            write_ready()
            advance(len(ended))
    write_ready()
    seconds = time.perf_counter() - start - engine.compile_seconds
    notice(
        f"{demand.requests:,} prompts of {prompt_tokens:,} tokens gave {new_tokens:,} new tokens in {seconds:,.1f} s, "
        f"{new_tokens / seconds:,.1f} tokens/s"
    )
    session.report(engine)
    return len(refused)


def _result(answer: Answer) -> dict[str, object]:
    done = answer.completion()
    return {key: getattr(done, key) for key in ("text", "finish_reason", "prompt_tokens", "token_ids", "logprobs")}
