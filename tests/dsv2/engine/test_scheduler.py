"""The scheduler against a toy device, whose every cache row records the whole text that it was computed from."""

import subprocess
import sys
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2.engine.pages import PagePool
from dsv2.engine.request import Request
from dsv2.engine.scheduler import Kind, Limits, Scheduler, Sequence

STOP = 0


def sequence(prompt, max_length, client=0):
    return Sequence(Request(list(prompt), max_length, client=client), list(prompt), max_length)


def scheduler_of(sequences, pool, limits):
    scheduler = Scheduler(pool, limits)
    for one in sequences:
        scheduler.add(one)
    return scheduler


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
        self.rows |= {target: dict(self.rows[source]) for source, target in batch.copies}
        sampled = {}
        for step in range(batch.steps):
            writes = {}
            for chunk in batch.chunks:
                request, start = chunk.sequence, chunk.start + step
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


def drive(requests, pool, limits, device, arrivals=None, aborts=None):
    """`arrivals` gives each request's step, and `aborts` maps steps to the numbers of requests."""
    scheduler, in_flight, added = Scheduler(pool, limits), [], []
    for step in range(5000):
        for request, arrival in zip(requests, arrivals or [0] * len(requests), strict=False):
            if arrival == step:
                scheduler.add(request)
                added.append(request)
        for request in requests[(aborts or {}).get(step, len(requests)) :][:1]:
            if request in added and not request.removed:
                scheduler.remove(request)
        if all(request.removed for request in requests):
            return
        if batch := scheduler.schedule():
            decode = batch.kind is Kind.DECODE
            assert len(batch.chunks) <= (limits.batch if decode else limits.step_requests)
            assert decode or sum(chunk.count for chunk in batch.chunks) <= limits.step_tokens
        assert len({page for request in scheduler.running for page in request.pages}) == pool.count - pool.free
        assert len({request.slot for request in scheduler.running} & set(range(limits.batch))) == len(scheduler.running)
        arrived, in_flight = in_flight, device.run(batch) if batch else []
        for request, token in arrived:
            if not request.removed:
                scheduler.deliver(request, token)
                if token == STOP or len(request.tokens) == request.max_length:
                    scheduler.remove(request)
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
    limits=st.builds(
        Limits, st.integers(1, 20), st.integers(1, 30), st.integers(1, 5), st.integers(1, 8), st.integers(1, 9)
    ),
    arrivals=st.lists(st.integers(0, 30), min_size=12, max_size=12),
    aborts=st.dictionaries(st.integers(0, 40), st.integers(0, 11), max_size=3),
    clients=st.integers(1, 3),
)
def test_every_request_gets_what_it_would_get_alone(work, page_size, spare, limits, arrivals, aborts, clients):
    longest = max(len(prompt) + new - 1 for prompt, new in work)
    pool = PagePool(-(-longest // page_size) + spare, page_size)
    device = Device(pool)
    for _ in range(2):  # The second round starts from what the first left in the pool.
        requests = [sequence(prompt, len(prompt) + new, i % clients) for i, (prompt, new) in enumerate(work)]
        drive(requests, pool, limits, device, arrivals, aborts)
        for number, (request, (prompt, new)) in enumerate(zip(requests, work, strict=True)):
            want = alone(prompt, len(prompt) + new)
            assert request.tokens == (want[: len(request.tokens)] if number in aborts.values() else want)
        assert pool.free == pool.count


def computed_tokens(device):
    return sum(chunk.count for batch in device.batches for chunk in batch.chunks)


def test_a_prefix_is_computed_once_even_when_the_requests_arrive_together():
    pool = PagePool(100, 4)
    device, stem = Device(pool), list(range(1, 42))
    drive([sequence([*stem, 50 + i, 9], 44) for i in range(10)], pool, Limits(16, 1000, 16), device)
    assert computed_tokens(device) <= len(stem) + 10 * 3


def test_a_later_turn_reuses_the_earlier_prompt_and_its_answer():
    pool = PagePool(20, 4)
    device, first = Device(pool), sequence([3, 1, 4, 1, 5, 9, 2], 11)
    drive([first], pool, Limits(4, 100, 4), device)
    second = sequence([*first.tokens, 6, 5], 20)
    drive([second], pool, Limits(4, 100, 4), device)
    assert second.request.cached_tokens == len(first.tokens) - 1 > 7


def test_the_text_released_longest_ago_is_forgotten_first_and_from_its_end():
    pool = PagePool(6, 2)
    device, limits = Device(pool), Limits(1, 100, 1)
    for prompt in ([1] * 6, [2] * 4, [3] * 4):
        drive([sequence(list(prompt), len(prompt) + 1)], pool, limits, device)
    assert [pool.match([token] * 6).length for token in (1, 2, 3)] == [4, 4, 4]


def test_bursts_grow_and_end_with_the_answer():
    scheduler = scheduler_of([sequence([1], 31)], PagePool(9, 16), Limits(4, 100, 4, burst=8))
    assert [batch.steps for batch in iter(scheduler.schedule, None)] == [1, 2, 4, 8, 8, 7]


@pytest.mark.parametrize(("requests", "clients", "longest"), [(20, 1, 8), (8, 2, 8), (9, 2, 1)])
def test_several_clients_get_bursts_only_in_a_small_batch(requests, clients, longest):
    sequences = [sequence([1], 31, i % clients) for i in range(requests)]
    scheduler = scheduler_of(sequences, PagePool(90, 16), Limits(20, 100, 4, burst=8))
    assert max(batch.steps for batch in iter(scheduler.schedule, None)) == longest


def steps_of_a_long_prompt(client):
    """Its chunks, and None for each decode step between them, beside an answer that is under way."""
    scheduler = scheduler_of([sequence([1], 1000)], PagePool(2000, 64), Limits(4, 16384, 4, burst=8))
    scheduler.schedule()
    scheduler.add(long := sequence([2] * 65536, 65537, client))
    steps = []
    while not long.awaited:
        batch = scheduler.schedule()
        steps.append(batch.chunks[0] if batch.kind is Kind.PREFILL else None)
    return steps


def test_another_clients_long_prompt_takes_turns_with_decoding_in_steps_of_a_small_share_of_its_work():
    steps = steps_of_a_long_prompt(client=1)
    assert all(steps[::2]) and not any(steps[1::2])
    work = [chunk.count * (1 + (chunk.start + chunk.count / 2) / 20_000) for chunk in steps[::2]]
    assert max(work) < sum(work) / 15 and len(work) < 32


def test_one_clients_prompts_are_prefilled_in_the_largest_steps():
    assert [chunk.count for chunk in steps_of_a_long_prompt(client=0)] == [16384] * 4


def test_requests_that_wait_for_a_shared_prefix_do_not_hold_up_others():
    choices = [sequence([context] * 8 + [choice, 9], 11) for context in range(5) for choice in range(4)]
    scheduler = scheduler_of(choices, PagePool(100, 4), Limits(32, 1000, 32))
    assert [len(batch.chunks) for batch in iter(scheduler.schedule, None)] == [5, 15]


def test_scheduling_needs_no_jax():
    code = "import sys, dsv2.engine.scheduler; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
