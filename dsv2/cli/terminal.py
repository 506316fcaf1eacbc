"""Writing to a terminal: results to standard output, everything else to standard error, and none of it as markup."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal cannot take them for commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str, end: str = "\n") -> None:
    """Writes a result. A pipe or a file gets it unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def notice(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


@contextmanager
def progress(unit: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. A terminal gets a bar, and a log gets a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(unit, total=total)
            yield lambda amount: bar.advance(task, amount)
        return

    done, logged = 0, -math.inf

    def advance(amount: int) -> None:
        nonlocal done, logged
        done += amount
        if amount and (done == total or time.monotonic() - logged > 10):
            notice(f"{done:,} of {total:,} {unit}")
            logged = time.monotonic()

    yield advance
