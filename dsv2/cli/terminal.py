"""Writing to a terminal: results to standard output, everything else to standard error, and none of it as markup."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal cannot take them for commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show(text: str, end: str = "\n") -> None:
    """Writes a result. A pipe or a file gets it unchanged."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def notice(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)
