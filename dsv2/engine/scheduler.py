"""Continuous batching: which tokens the next step computes, and in which pages.

The scheduler runs one step ahead of the device. It counts a token as computed once its step is scheduled, and may
schedule a token whose value is still on its way back. It reads no clock, so every host makes the same schedule.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from dsv2.engine.pages import PagePool, Prefix

BURST_REQUESTS = 8  # With more than these, a step is long enough to hide the host's work.


@dataclass(eq=False)
class Request:
    """One text being continued."""

    tokens: list[int]  # The prompt, then each new token as it arrives.
    max_length: int
    computed: int = 0  # The tokens whose rows are in `pages`.
    awaited: int = 0  # Tokens sampled on the device that have not arrived.
    reused: int | None = None  # The prompt's tokens that were found in the cache.
    pages: list[int] = field(default_factory=list)
    published: list[Prefix] = field(default_factory=list)  # One for each of the whole pages that others can find.

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited


@dataclass(frozen=True, slots=True)
class Chunk[R: Request]:
    """Consecutive tokens of one request. If they reach its end, the step samples the next."""

    request: R
    start: int
    count: int
    samples: bool


@dataclass(frozen=True)
class Batch[R: Request]:
    chunks: list[Chunk[R]]
    decode: bool
    copies: list[tuple[int, int]]  # Pages to copy, from and to, in this order, before the step.
    steps: int = 1  # A burst: this many decode steps in a row, each from the tokens that the last one sampled.


@dataclass(frozen=True)
class Limits:
    batch: int  # Requests that run at once.
    step_tokens: int  # Tokens in one prefill step.
    step_requests: int  # Requests in one prefill step.
    burst: int = 1  # Decode steps that are scheduled at once.


class Scheduler[R: Request]:
    """First come, first served, prefill before decode. Any one request must fit in the pool by itself."""

    def __init__(self, requests: Iterable[R], pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.running: list[R] = []
        self._waiting: deque[R] = deque()
        self._source = iter(requests)  # Read only a batch ahead, so that memory does not grow with their number.
        self._streak = 0  # Decode steps since a request was last admitted.

    def schedule(self) -> Batch[R] | None:
        """The next step, or None if there is nothing to do until the awaited tokens arrive."""
        self._waiting.extend(islice(self._source, max(self.limits.batch - len(self._waiting), 0)))
        chunks, copies = self._prefill()
        if chunks:
            return Batch(chunks, False, copies)
        steps = self._burst()
        chunks = self._decode(steps)
        self._streak += steps
        return Batch(chunks, True, copies, steps) if chunks else None

    def deliver(self, request: R, token: int) -> None:
        request.awaited -= 1
        request.tokens.append(token)

    def finish(self, request: R) -> None:
        if request in self.running:
            self._evict(request)
        else:
            self._waiting.remove(request)  # It was pre-empted while its last token was on the way.

    def suspend(self) -> None:
        """Gives back every page. The requests go on later, from whatever the pool still remembers of them."""
        while self.running:
            self._preempt()

    def _prefill(self) -> tuple[list[Chunk[R]], list[tuple[int, int]]]:
        chunks: list[Chunk[R]] = []
        copies: list[tuple[int, int]] = []
        unwritten: set[int] = set()
        room = self.limits.step_tokens
        unfinished = deque(request for request in self.running if request.length - request.computed > 1)
        # A prefill step reads all the weights, so it waits until there are places for several requests.
        places = self.limits.batch - len(self.running)
        admitting = bool(unfinished) or places >= min(len(self._waiting), self.limits.batch // 8)
        while room and len(chunks) < self.limits.step_requests:
            if unfinished:
                request = unfinished.popleft()
            elif admitting and self._admit(unwritten, copies):
                request = self.running[-1]
            else:
                break
            if (left := request.length - request.computed) > 1:  # A single token is a decode step's work.
                chunks.append(self._advance(request, min(left, room)))
                room -= chunks[-1].count
                unwritten.update(request.pages[chunks[-1].start // self.pool.page_size :])
        return chunks, copies

    def _admit(self, unwritten: set[int], copies: list[tuple[int, int]]) -> bool:
        if not self._waiting or len(self.running) >= self.limits.batch or self._waiting[0].awaited:
            return False
        request, pool = self._waiting[0], self.pool
        match = pool.match(request.tokens[:-1])  # The last token is always computed, for its logits.
        if match.partial in unwritten or not unwritten.isdisjoint(match.shared):
            return False  # This very step computes its prefix. In the next, it can be shared.
        new = pool.pages_for(request.length) - len(match.shared)
        if new + sum(map(pool.is_free, match.shared)) + len(self.running) > pool.free:
            return False  # Each running request keeps a page to grow into, or it would soon push this one out.
        pool.share(match.shared)
        request.pages = match.shared + [pool.allocate() for _ in range(new)]
        request.published, request.computed = match.prefixes, match.length
        if match.partial is not None:
            copies.append((match.partial, request.pages[len(match.shared)]))
        if request.reused is None:
            request.reused = match.length
        self.running.append(self._waiting.popleft())
        self._streak = 0
        return True

    def _burst(self) -> int:
        """Steps past a stop token are wasted, so bursts start short, and only when nobody waits for a place or page."""
        if self._waiting or len(self.running) > min(BURST_REQUESTS, self.pool.free):
            return 1
        left = (request.max_length - request.length for request in self.running if request.length < request.max_length)
        return min(self.limits.burst, self.pool.page_size, max(self._streak, 1), *left)

    def _decode(self, steps: int) -> list[Chunk[R]]:
        chunks = []
        for request in self.running:  # Pre-emption shortens the list from its end, ahead of this loop.
            if request.length == request.max_length:
                continue
            if request.computed + steps > len(request.pages) * self.pool.page_size:
                while not self.pool.free and self.running[-1] is not request:
                    self._preempt()
                if not self.pool.free:
                    break  # The newest request waits. An older one will finish, or take its pages.
                request.pages.append(self.pool.allocate())
            chunks.append(self._advance(request, 1, steps))
        return chunks

    def _advance(self, request: R, count: int, steps: int = 1) -> Chunk[R]:
        chunk = Chunk(request, request.computed, count, request.computed + count == request.length)
        request.computed += count * steps
        request.awaited += chunk.samples * steps
        self._publish(request, whole_pages=True)
        return chunk

    def _publish(self, request: R, whole_pages: bool) -> None:
        size, known, published = self.pool.page_size, min(request.computed, len(request.tokens)), request.published
        for index in range(len(published), known // size if whole_pages else self.pool.pages_for(known)):
            tokens = tuple(request.tokens[index * size : min((index + 1) * size, known)])
            published.append(self.pool.publish(published[-1] if index else None, tokens, request.pages[index]))

    def _preempt(self) -> None:
        self._waiting.appendleft(self.running[-1])
        self._evict(self.running[-1])

    def _evict(self, request: R) -> None:
        self._publish(request, whole_pages=False)
        self.pool.release(request.pages)
        request.pages, request.published, request.computed = [], [], 0
        self.running.remove(request)
