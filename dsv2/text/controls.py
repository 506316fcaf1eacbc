"""Keeps people's text apart from the control tokens that only a template may write."""

import json
import re
from collections.abc import Collection
from itertools import islice
from typing import Any

from dsv2.errors import Error


class Controls:
    """Before a template runs, `escape` breaks up each control token's spelling with a marker character.

    Whatever spelling is whole in the prompt was then written by the template, and `split` takes the markers out again.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self.spellings = frozenset(spellings)
        longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        initials = re.escape("".join({spelling[0] for spelling in spellings}))
        pattern = f"(?=[{initials}])(?:{longest_first})" if spellings else "(?!)"
        self._spelling, self._initial = re.compile(f"({pattern})"), re.compile(f"(?={pattern}).", re.DOTALL)
        # A spelling that opens with a word is left out: its beginnings are ordinary words, such as a role's name.
        self._beginnings = {s[:end] for s in spellings if not s[0].isalnum() for end in range(1, len(s))}
        self._longest = max(map(len, spellings), default=0)

    def occur_in(self, text: str) -> bool:
        return self._spelling.search(text) is not None

    def parts(self, text: str) -> list[str]:
        """Text and control tokens in turn: even items are text, odd items are tokens' spellings."""
        return self._spelling.split(text)

    def escape(self, value: Any, marker: str) -> Any:
        """A copy of any JSON, in whose keys and strings no spelling is whole."""
        if isinstance(value, dict):
            return {self.escape(key, marker): self.escape(item, marker) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, marker) for item in value]
        if not isinstance(value, str):
            return value
        # A text that ends in the beginning of a spelling could be completed by the next one.
        text, end = value, len(value.rstrip())
        for at in range(end - 1, max(end - self._longest, -1), -1):
            if value[at:end] in self._beginnings:
                text = text[: at + 1] + marker + text[at + 1 :]
        return self._initial.sub(rf"\g<0>{marker}", text)

    def split(self, prompt: str, marker: str) -> list[str]:
        """The `parts` of a prompt, without the markers."""
        markers = re.compile("|".join(map(re.escape, _written_forms(marker))))
        return [markers.sub("", part) for part in self.parts(prompt)]


def unused_characters(count: int, value: Any) -> list[str]:
    """Private-use characters that occur nowhere in this JSON value, not even as an escape sequence."""
    used = set(re.findall(r"\\udb[89a-f].\\+ud[c-f]..|\\U00(?:0f|10)....", json.dumps(value)))
    used = {form.replace("\\\\", "\\") for form in used}
    unused = (c for c in map(chr, range(0x10FFFD, 0xEFFFF, -1)) if used.isdisjoint(_written_forms(c)))
    if len(found := list(islice(unused, count))) < count:
        raise Error("The conversation uses every private-use character, and the chat template needs two for itself.")
    return found


def _written_forms(character: str) -> tuple[str, str, str]:
    """As itself, in ASCII-only JSON, and in a dict or list that a template prints."""
    return character, json.dumps(character)[1:-1], repr(character)[1:-1]
