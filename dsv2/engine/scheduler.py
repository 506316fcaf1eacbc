"""Continuous batching: which tokens the next step computes, and in which pages.

The scheduler runs one step ahead of the device. It counts a token as computed once its step is scheduled, and may
schedule a token whose value is still on its way back. It reads no clock, so every host makes the same schedule.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice

from dsv2.engine.pages import Match, PagePool, Prefix
from dsv2.engine.request import Matcher, Request

BURST_REQUESTS = 8  # With more than these, a burst is too long for the next of several clients to wait for.
BREAK_EVEN_CONTEXT = 20_480  # Attention over this many tokens takes about as long as the rest of a prefill.


class Kind(Enum):
    PREFILL = "prefill"  # Any number of tokens for each request, back to back.
    DECODE = "decode"  # A row for each token.


@dataclass(eq=False)
class Sequence:
    """A request's progress through the engine."""

    request: Request
    tokens: list[int]  # The prompt, then each new token as it arrives.
    max_length: int
    matcher: Matcher | None = None
    computed: int = 0  # The tokens whose rows are in `pages`.
    awaited: int = 0  # Tokens sampled on the device that have not arrived.
    pages: list[int] = field(default_factory=list)
    published: list[Prefix] = field(default_factory=list)  # Its whole pages that are in the prefix cache.
    slot: int = -1  # While it runs, its row in the device's tables of penalties.
    slot_filled: bool = False
    removed: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def prefill_left(self) -> int:
        """The tokens that prefill steps have yet to compute. A single last token is a decode step's work."""
        length = self.length
        return min(length, self.max_length - 1) - self.computed if length - self.computed > 1 else 0

    @property
    def decodes(self) -> bool:
        return self.computed + 1 == self.length < self.max_length


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. If they reach its end, the step samples the next."""

    sequence: Sequence
    start: int
    count: int
    samples: bool

    @property
    def scored(self) -> range:
        """The positions of the prompt's tokens that this chunk predicts, and whose log-probabilities are wanted."""
        request = self.sequence.request
        if (first := request.next_score) is None:
            return range(0)
        return range(max(first, self.start + 1), min(self.start + self.count + 1, len(request.prompt)))


@dataclass(frozen=True)
class Batch:
    kind: Kind
    chunks: list[Chunk]
    copies: list[tuple[int, int]]  # Pages to copy before the step, from and to. None is read after it is written.
    steps: int = 1  # A burst: this many decode steps in a row, each from the tokens that the last one sampled.


@dataclass(frozen=True)
class Limits:
    batch: int  # Requests that run at once.
    step_tokens: int  # Tokens in one prefill step.
    step_requests: int  # Requests in one prefill step.
    burst: int = 1  # Decode steps that are scheduled at once.
    shared_step_tokens: int = 8192  # Tokens in a prefill step that another client's answer has to wait for.


class Scheduler:
    """First come, first served. Any one sequence must fit in the pool by itself.

    With one client, prefill goes before decode, which is quickest overall. With several, prefill steps are short and
    take turns with decode steps, so that answers keep flowing.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._free_slots = list(range(limits.batch))
        self._decode_streak = 0  # Decode steps since a request was last admitted.
        self._last = Kind.DECODE
        self._unpublished: list[Sequence] = []  # Those that have filled pages since the last `_publish_pages`.

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        sequence.removed = True
        if sequence in self._waiting:
            del self._waiting[sequence]
        else:
            self._evict(sequence)

    def deliver(self, sequence: Sequence, token: int) -> None:
        sequence.awaited -= 1
        sequence.tokens.append(token)

    def schedule(self) -> Batch | None:
        """The next step, or None if there is nothing to do until the awaited tokens arrive."""
        self._publish_pages()
        prefilling = deque(sequence for sequence in self.running if sequence.prefill_left)
        shared = bool(prefilling or self._waiting) and self._is_shared()
        if shared and self._last is Kind.PREFILL and (chunks := self._decode(1)):
            batch = Batch(Kind.DECODE, chunks, [])
        else:
            chunks, copies = self._prefill(prefilling, shared)
            if chunks:
                batch = Batch(Kind.PREFILL, chunks, copies)
            else:
                steps = self._burst()
                batch = Batch(Kind.DECODE, self._decode(steps), copies, steps)
                self._decode_streak += steps
        self._last = batch.kind
        return batch if batch.chunks else None

    def _is_shared(self) -> bool:
        """Whether an answer is under way, and more than one client is being served."""
        clients = {sequence.request.client for sequence in (*self.running, *islice(self._waiting, 1))}
        return len(clients) > 1 and any(sequence.decodes for sequence in self.running)

    def _prefill(self, prefilling: deque[Sequence], shared: bool) -> tuple[list[Chunk], list[tuple[int, int]]]:
        limits = self.limits
        chunks: list[Chunk] = []
        copies: list[tuple[int, int]] = []
        unwritten: set[int] = set()
        room = min(limits.step_tokens, limits.shared_step_tokens) if shared else limits.step_tokens
        # A prefill step reads all the weights, so it waits until there are slots for several requests.
        slots = limits.batch - len(self.running)
        admitting = bool(prefilling) or slots >= min(len(self._waiting), limits.batch // 8)
        queue = deque(islice(self._waiting, limits.batch) if admitting and slots else ())
        while room > 0 and len(chunks) < limits.step_requests:
            sequence = prefilling.popleft() if prefilling else self._admit_next(queue, unwritten, copies)
            if sequence is None:
                break
            if left := sequence.prefill_left:
                cost = _token_cost(sequence.computed, left) if shared else 1
                chunks.append(chunk := self._advance(sequence, min(left, max(room // cost, 1))))
                room -= chunk.count * cost
                unwritten.update(sequence.pages[chunk.start // self.pool.page_size :])
        return chunks, copies

    def _admit_next(
        self, queue: deque[Sequence], unwritten: set[int], copies: list[tuple[int, int]]
    ) -> Sequence | None:
        """Passes over those whose prefix this very step computes: in the next, they can share it."""
        while queue and self._free_slots and not (sequence := queue.popleft()).awaited:
            self._publish_pages()
            # The token before the first one that is to be sampled or scored is always computed, for its logits.
            match = self.pool.match(sequence.tokens[: (sequence.request.next_score or len(sequence.tokens)) - 1])
            if match.partial not in unwritten and unwritten.isdisjoint(match.shared):
                return sequence if self._admit(sequence, match, copies) else None
        return None

    def _admit(self, sequence: Sequence, match: Match, copies: list[tuple[int, int]]) -> bool:
        pool = self.pool
        new = pool.pages_for(min(sequence.length, sequence.max_length - 1)) - len(match.shared)
        if new + sum(map(pool.is_free, match.shared)) + len(self.running) > pool.free:
            return False  # Each running request keeps a page to grow into, or it would soon push this one out.
        pool.share(match.shared)
        sequence.pages = match.shared + [pool.allocate() for _ in range(new)]
        sequence.published, sequence.computed = match.prefixes, match.length
        sequence.slot, sequence.slot_filled = self._free_slots.pop(), False
        if match.partial is not None:
            copies.append((match.partial, sequence.pages[len(match.shared)]))
        if sequence.request.started is None:
            sequence.request.cached_tokens = match.length
        del self._waiting[sequence]
        self.running.append(sequence)
        self._decode_streak = 0
        return True

    def _burst(self) -> int:
        """Steps past a stop token are wasted, so bursts start short, and only when nobody waits for a slot or page."""
        if self._waiting or len(self.running) > self.pool.free:
            return 1
        if len(self.running) > BURST_REQUESTS and len({sequence.request.client for sequence in self.running}) > 1:
            return 1
        left = (sequence.max_length - sequence.length for sequence in self.running if sequence.decodes)
        return min(self.limits.burst, self.pool.page_size, self._decode_streak + 1, *left)

    def _decode(self, steps: int) -> list[Chunk]:
        chunks = []
        for sequence in self.running:  # Pre-emption shortens the list from its end, ahead of this loop.
            if not sequence.decodes:
                continue
            if sequence.computed + steps > len(sequence.pages) * self.pool.page_size:
                while not self.pool.free and self.running[-1] is not sequence:
                    self._preempt()
                if not self.pool.free:
                    break  # The newest request waits. An older one will finish, or take its pages.
                sequence.pages.append(self.pool.allocate())
            chunks.append(self._advance(sequence, 1, steps))
        return chunks

    def _advance(self, sequence: Sequence, count: int, steps: int = 1) -> Chunk:
        chunk = Chunk(sequence, sequence.computed, count, sequence.computed + count == sequence.length)
        sequence.computed += count * steps
        sequence.awaited += chunk.samples * steps
        if sequence.computed // self.pool.page_size > len(sequence.published):
            self._unpublished.append(sequence)
        return chunk

    def _publish_pages(self) -> None:
        """Left until the next step or the next match, so that a lone prompt is launched first."""
        while self._unpublished:
            self._publish(self._unpublished.pop(0), whole_pages=True)

    def _publish(self, sequence: Sequence, whole_pages: bool) -> None:
        size, known, published = self.pool.page_size, min(sequence.computed, len(sequence.tokens)), sequence.published
        for index in range(len(published), known // size if whole_pages else self.pool.pages_for(known)):
            tokens = tuple(sequence.tokens[index * size : min((index + 1) * size, known)])
            published.append(self.pool.publish(published[-1] if index else None, tokens, sequence.pages[index]))

    def _preempt(self) -> None:
        newest = self.running[-1]
        self._evict(newest)
        self._waiting[newest] = None
        self._waiting.move_to_end(newest, last=False)
        self.preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence, whole_pages=False)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages, sequence.published, sequence.computed = [], [], 0
        self.running.remove(sequence)


def _token_cost(context: int, count: int) -> int:
    """About how many times dearer a token is after that much context. A power of two suits the compiled shapes."""
    if context + count < BREAK_EVEN_CONTEXT // 4:
        return 1
    return 1 << (-(-context // BREAK_EVEN_CONTEXT)).bit_length()
