"""The scheduler against a toy device, whose every cache row records the whole text that it was computed from."""

import subprocess
import sys
import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2.engine.pages import PagePool
from dsv2.engine.scheduler import Limits, Request, Scheduler

STOP = 0


def next_token(text):
    return zlib.crc32(bytes(text)) % 7


def alone(prompt, max_length):
    text = list(prompt)
    while len(text) < max_length and (len(text) == len(prompt) or text[-1] != STOP):
        text.append(next_token(text))
    return text


class Device:
    def __init__(self, pool):
        self.size, self.rows, self.sampled = pool.page_size, {}, {}
        self.batches = []

    def run(self, batch):
        self.batches.append(batch)
        for source, target in batch.copies:
            self.rows[target] = dict(self.rows[source])
        sampled = {}
        for step in range(batch.steps):
            writes = {}
            for chunk in batch.chunks:
                request, start = chunk.request, chunk.start + step
                if step:
                    text = sampled[request][-1]
                else:  # Only the batch just before can supply a token.
                    known = len(request.tokens) >= start + chunk.count
                    text = tuple(request.tokens[: start + chunk.count]) if known else self.sampled[request][-1]
                assert len(text) == start + chunk.count
                for i in range(start):
                    assert self.rows[request.pages[i // self.size]][i % self.size] == text[: i + 1]
                for i in range(start, len(text)):
                    slot = request.pages[i // self.size], i % self.size
                    assert slot not in writes
                    writes[slot] = text[: i + 1]
                if chunk.samples:
                    sampled.setdefault(request, []).append((*text, next_token(text)))
            for (page, row), text in writes.items():
                self.rows.setdefault(page, {})[row] = text
        self.sampled = sampled
        return [(request, text[-1]) for request, texts in sampled.items() for text in texts]


def drive(requests, pool, limits, device, suspend_at=()):
    scheduler, finished, in_flight = Scheduler(requests, pool, limits), set(), []
    for step in range(5000):
        batch = scheduler.schedule()
        if batch is None and not in_flight:
            return
        if batch:
            assert len(batch.chunks) <= (limits.batch if batch.decode else limits.step_requests)
            assert batch.decode or sum(chunk.count for chunk in batch.chunks) <= limits.step_tokens
        assert len({page for request in scheduler.running for page in request.pages}) == pool.count - pool.free
        arrived, in_flight = in_flight, device.run(batch) if batch else []
        for request, token in arrived:
            if request not in finished:
                scheduler.deliver(request, token)
                if token == STOP or len(request.tokens) == request.max_length:
                    scheduler.finish(request)
                    finished.add(request)
        if step in suspend_at:
            scheduler.suspend()
            assert pool.free == pool.count
    raise AssertionError("the scheduler makes no progress")


@st.composite
def workloads(draw):
    text = st.lists(st.integers(1, 2), max_size=14)
    stems = draw(st.lists(text, min_size=1, max_size=3))
    prompt = st.builds(lambda stem, tail: stem + tail or [1], st.sampled_from(stems), text)
    return draw(st.lists(st.tuples(prompt, st.integers(1, 12)), min_size=1, max_size=12))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    work=workloads(),
    page_size=st.integers(1, 5),
    spare=st.integers(0, 20),
    limits=st.builds(Limits, st.integers(1, 20), st.integers(1, 30), st.integers(1, 5), st.integers(1, 8)),
    suspend_at=st.sets(st.integers(0, 30), max_size=3),
)
def test_every_request_gets_what_it_would_get_alone(work, page_size, spare, limits, suspend_at):
    longest = max(len(prompt) + new - 1 for prompt, new in work)
    pool = PagePool(-(-longest // page_size) + spare, page_size)
    device = Device(pool)
    for _ in range(2):  # The second round starts from what the first left in the pool.
        requests = [Request(list(prompt), len(prompt) + new) for prompt, new in work]
        drive(requests, pool, limits, device, suspend_at)
        assert [request.tokens for request in requests] == [alone(prompt, len(prompt) + new) for prompt, new in work]
        assert pool.free == pool.count


def computed_tokens(device):
    return sum(chunk.count for batch in device.batches for chunk in batch.chunks)


def test_a_prefix_is_computed_once_even_when_the_requests_arrive_together():
    pool = PagePool(100, 4)
    device, stem = Device(pool), list(range(1, 42))
    drive([Request([*stem, 50 + i, 9], 44) for i in range(10)], pool, Limits(16, 1000, 16), device)
    assert computed_tokens(device) <= len(stem) + 10 * 3


def test_a_later_turn_reuses_the_earlier_prompt_and_its_answer():
    pool = PagePool(20, 4)
    device, first = Device(pool), Request([3, 1, 4, 1, 5, 9, 2], 11)
    drive([first], pool, Limits(4, 100, 4), device)
    second = Request([*first.tokens, 6, 5], 20)
    drive([second], pool, Limits(4, 100, 4), device)
    assert second.reused == len(first.tokens) - 1 > 7


def test_the_text_released_longest_ago_is_forgotten_first_and_from_its_end():
    pool = PagePool(6, 2)
    device, limits = Device(pool), Limits(1, 100, 1)
    for prompt in ([1] * 6, [2] * 4, [3] * 4):
        drive([Request(list(prompt), len(prompt) + 1)], pool, limits, device)
    assert [pool.match([token] * 6).length for token in (1, 2, 3)] == [4, 4, 4]


def test_bursts_grow_and_end_with_the_answer():
    scheduler = Scheduler([Request([1], 31)], PagePool(9, 16), Limits(4, 100, 4, burst=8))
    assert [batch.steps for batch in iter(scheduler.schedule, None)] == [1, 1, 2, 4, 8, 8, 6]


def test_requests_are_read_only_a_little_ahead():
    taken = []
    requests = (taken.append(i) or Request([1, 2], 5) for i in range(10_000))
    Scheduler(requests, PagePool(50, 4), Limits(4, 100, 4)).schedule()
    assert len(taken) == 4


def test_scheduling_needs_no_jax():
    code = "import sys, dsv2.engine.scheduler; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
