"""The cache's pages: their reference counts, and the prefix cache that finds computed pages by their tokens."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

_TOKENS = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Prefix:
    """A node in the prefix cache's tree: `page` holds the rows of `tokens`, which follow those of `parent`."""

    page: int
    tokens: tuple[int, ...]
    parent: "Prefix | None" = field(repr=False)
    children: list["Prefix"] = field(default_factory=list, repr=False)  # Sorted by their tokens.

    def closest(self, tokens: tuple[int, ...]) -> tuple["Prefix", int]:
        """The child that starts most like `tokens`, and the number of tokens that they have in common."""
        place = bisect_left(self.children, tokens, key=_TOKENS)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return self.children[place], len(tokens)
        best, most = self, 0
        for child in self.children[max(place - 1, 0) : place + 1]:
            if (common := _common_length(child.tokens, tokens)) > most:
                best, most = child, common
        return best, most


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass(frozen=True)
class Match:
    """The longest prefix of a prompt that is in the cache."""

    prefixes: list[Prefix]  # Whole pages, to be read where they are.
    partial: int | None  # A page whose first rows come next. It has to be copied, since the rest will differ.
    length: int

    @cached_property
    def shared(self) -> list[int]:
        return [prefix.page for prefix in self.prefixes]


class PagePool:
    """A page with no references stays in the prefix cache until it is reallocated, least recently used first."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self._root = Prefix(-1, (), None)
        self._references = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # In the order in which they will be handed out.
        self._prefixes: dict[int, Prefix] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if (prefix := self._prefixes.pop(page, None)) and prefix.parent:
            siblings = prefix.parent.children
            del siblings[bisect_left(siblings, prefix.tokens, key=_TOKENS)]
        self._references[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._free.pop(page, None)
            self._references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end, since later pages need the earlier ones.
            self._references[page] -= 1
            if not self._references[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._prefixes)

    def publish(self, parent: Prefix | None, tokens: tuple[int, ...], page: int) -> Prefix:
        """Records that `page` holds `tokens` after `parent`, unless another page already does."""
        parent = parent or self._root
        known, common = parent.closest(tokens)
        if common == len(tokens):
            return known
        self._prefixes[page] = prefix = Prefix(page, tokens, parent)
        parent.children.insert(bisect_left(parent.children, tokens, key=_TOKENS), prefix)
        return prefix

    def match(self, tokens: Sequence[int]) -> Match:
        """Less than a page counts as nothing: a step with no cached context at all is the cheaper one."""
        shared: list[Prefix] = []
        prefix, size = self._root, self.page_size
        while True:
            start = len(shared) * size
            child, common = prefix.closest(tuple(tokens[start : start + size]))
            if common < size:
                break
            shared.append(child)
            prefix = child
        if shared and common:
            return Match(shared, child.page, start + common)
        return Match(shared, None, start)
