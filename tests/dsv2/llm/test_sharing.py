"""Calls share one engine: they are batched together, and nothing that happens to one reaches another."""

import asyncio
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import replace
from itertools import chain, islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2.engine import loop, runner, sizing
from dsv2.engine.runner import Runner
from dsv2.engine.scheduler import Kind
from dsv2.model import new_pages
from dsv2_platforms import use_kernels
from tests.engines import GREEDY, assert_greedy, engine_of, ids, is_idle

SEEDED = {"temperature": 1, "seed": 1, "max_tokens": 40, "stop_tokens": ()}
PROMPT = ids(70)


@pytest.fixture(scope="module")
def whole(llm):
    return llm.generate([PROMPT], **SEEDED)[0]


@pytest.fixture
def batches(monkeypatch):
    seen, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *given: seen.append(given[2]) or launch(*given))
    return seen


def test_an_abandoned_stream_leaks_nothing(llm, whole):
    stream = llm.stream(PROMPT, **SEEDED)
    next(stream)
    assert llm.stats().running == 1 and llm.stats().cache_tokens_used == 128
    del stream
    assert is_idle(llm)
    assert llm.generate([PROMPT], **SEEDED) == [whole]


def test_a_stream_left_waiting_gives_way_and_can_go_on(llm, monkeypatch):
    monkeypatch.setattr(loop, "UNREAD_STEPS", 2)
    long = SEEDED | {"max_tokens": 150}
    stream = llm.stream(PROMPT, **long)
    text = next(stream)
    llm.generate([[5] * 500], max_tokens=2)  # Takes the whole cache.
    assert (llm.stats().waiting, llm.stats().cache_tokens_used) == (1, 0)
    assert text + "".join(stream) == llm.generate([PROMPT], **long)[0].text


def test_streams_in_threads_are_batched_together(llm, whole, batches):
    started = threading.Barrier(4)

    def text(_):
        stream = llm.stream(PROMPT, **SEEDED | {"max_tokens": 200})
        first = next(stream)
        started.wait()
        return first + "".join(stream)

    with ThreadPoolExecutor(4) as threads:
        [only] = set(threads.map(text, range(4)))
    assert only.startswith(whole.text[:-1]) and is_idle(llm)
    assert max(len({chunk.sequence.request.client for chunk in batch.chunks}) for batch in batches) > 1


def test_a_stream_goes_on_while_another_calls_prompt_is_prefilled(llm, batches):
    stream = llm.stream([5], **SEEDED | {"max_tokens": 60})
    next(stream)
    batches.clear()
    llm.generate([ids(300, seed=1)], max_tokens=1)
    stream.close()
    kinds = [batch.kind for batch in batches]
    assert kinds[:13] == [Kind.PREFILL, Kind.DECODE] * 6 + [Kind.PREFILL]


def test_tasks_and_threads_are_served_together_and_a_cancelled_task_frees_its_pages(llm, whole, batches):
    async def text():
        return "".join([piece async for piece in llm.astream(PROMPT, **SEEDED)])

    async def endless(begun):
        async with aclosing(llm.adeltas([llm.prepare([7], max_tokens=500, **GREEDY)])) as deltas:
            async for _ in deltas:
                begun.set()

    async def main():
        task = asyncio.create_task(endless(begun := asyncio.Event()))
        await begun.wait()
        blocking = asyncio.to_thread(llm.generate, [PROMPT], **SEEDED)
        results = asyncio.gather(text(), llm.agenerate([PROMPT], **SEEDED), blocking)
        task.cancel()
        return await results

    before = llm.stats().generated_tokens
    assert asyncio.run(main()) == [whole.text, [whole], [whole]]
    llm._loop._worker.submit(int).result()
    assert is_idle(llm) and llm.stats().generated_tokens - before < 3 * 40 + 500
    assert max(len({chunk.sequence.request.client for chunk in batch.chunks}) for batch in batches) > 1


def test_an_unforeseen_exception_in_a_step_reaches_the_task_and_the_engine_goes_on(llm, whole, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(dsv2.Error, match="division by zero"):
        patch.setattr(Runner, "launch", lambda *_: 1 / 0)
        asyncio.run(llm.agenerate([PROMPT]))
    assert asyncio.run(llm.agenerate([PROMPT], **SEEDED)) == [whole]


def test_one_callers_choice_of_kernels_is_not_anothers(llm, whole):
    stream = llm.stream(PROMPT, **SEEDED)
    text = next(stream)
    with use_kernels("sample=-xla"):
        for call in (llm.generate, lambda prompts: asyncio.run(llm.agenerate(prompts))):
            with pytest.raises(dsv2.Error, match="sample"):
                call([[5]])
    assert text + "".join(stream) == whole.text


@contextmanager
def poisoned(model, token):
    weight = model.embed_tokens.weight
    original = weight[...]
    weight[...] = original.at[token].set(jnp.nan)
    try:
        yield
    finally:
        weight[...] = original


def test_a_row_with_non_finite_logits_fails_alone_and_is_named(llm):
    prompts = [ids(9), [5, 299, 6], ids(70), {"prompt": [5, 299, 6], "prompt_logprobs": True, "max_tokens": 0}, ids(8)]
    want = llm.generate(prompts[::2], max_tokens=4, **GREEDY)
    with poisoned(llm.model, 299):
        results = list(llm.results(prompts, max_tokens=4, **GREEDY))
        with pytest.raises(dsv2.Error, match=r"prompts\[1\]: The logits are not finite"):
            llm.generate(prompts[:3], max_tokens=4, **GREEDY)
        assert is_idle(llm) and llm.generate(prompts[::2], max_tokens=4, **GREEDY) == want
    assert results[::2] == [[done] for done in want]
    assert all(isinstance(error, dsv2.Error) and "not finite" in str(error) for error in results[1::2])


def test_results_come_in_order_with_each_refusal_in_its_place(llm):
    given = dsv2.Error("not JSON")
    rows = iter([[], {"prompt": [5], "max_tokens": 30}, given, {"prompt": [6], "n": 2}, [5] * 513])
    empty, [long], passed, pair, huge = llm.results(rows, max_tokens=2, **GREEDY)
    assert "empty" in str(empty) and passed is given and "fixed at 512" in str(huge)
    assert [len(done.token_ids) for done in (long, *pair)] == [30, 2, 2]


ROWS = st.fixed_dictionaries(
    {
        "prompt": st.builds(lambda shared, own: ids(200)[:shared] + ids(own), st.integers(0, 150), st.integers(1, 40)),
        "max_tokens": st.integers(3, 30),
        "seed": st.integers(0, 3),
        "temperature": st.sampled_from([0, 1.5]),
    },
    optional={
        "n": st.just(2),
        "top_k": st.just(20),
        "min_p": st.just(0.2),
        "repetition_penalty": st.just(1.5),
        "frequency_penalty": st.just(1),
        "logit_bias": st.just({1: 3, 40: 2}),
        "min_tokens": st.just(3),
        "stop": st.just("e"),
        "top_logprobs": st.just(2),
        "prompt_logprobs": st.just(True),
        "response_format": st.just({"type": "json_object"}),
    },
)


def check_interleaving(llm, rows, moves):
    """A move starts a call, reads some of its deltas, or drops it. The others run on whenever one is read."""
    calls, seen, dropped = [llm.deltas([row]) for row in rows], [[] for _ in rows], set()
    for number, reads in moves:
        number %= len(rows)
        if not reads:
            calls[number].close()
            dropped.add(number)
        seen[number] += (delta for _, delta in zip(range(reads), calls[number], strict=False))
    for call, deltas in zip(calls, seen, strict=True):
        deltas += call
    assert is_idle(llm)
    for number, (row, deltas) in enumerate(zip(rows, seen, strict=True)):
        for index, alone in enumerate(llm.generate([row])):
            own = [delta for delta in deltas if delta.index == index]
            tokens = [token for delta in own for token in delta.token_ids]
            assert tokens == alone.token_ids[: len(tokens)]
            if number not in dropped:
                done = own[-1].completion
                assert done == alone and "".join(delta.text for delta in own) == alone.text
                np.testing.assert_allclose(done.logprobs, alone.logprobs, atol=1e-4)
                np.testing.assert_allclose(own[0].prompt_logprobs or 0, alone.prompt_logprobs or 0, atol=1e-4)


INTERLEAVINGS = {
    "rows": st.lists(ROWS, min_size=2, max_size=6),
    "moves": st.lists(st.tuples(st.integers(0, 5), st.sampled_from([1, 1, 1, 2, 5, 0])), min_size=4, max_size=20),
}


@settings(max_examples=8)
@given(**INTERLEAVINGS)
def test_any_interleaving_gives_each_request_what_it_gets_alone(llm, rows, moves):
    check_interleaving(llm, rows, moves)


@pytest.mark.slow
@settings(max_examples=50)
@given(**INTERLEAVINGS)
def test_so_do_many_more(llm, rows, moves):
    check_interleaving(llm, rows, moves)


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_racing_threads_and_tasks_get_what_each_gets_alone(llm, monkeypatch, eager_switching):
    """Every other call leaves after two deltas. Readers are soon taken to be behind, so they lose their pages too."""
    extras = [{}, {"stop": "e"}, {"presence_penalty": 1}, {"response_format": {"type": "json_object"}}, {"top_k": 5}]
    rows = [SEEDED | {"prompt": ids(5 + 30 * i), "max_tokens": 12} | extra for i, extra in enumerate(extras)]
    alone = [llm.generate([row])[0].token_ids for row in rows]

    async def in_a_task(row, most):
        tokens = []
        async with aclosing(llm.adeltas([row])) as deltas:
            async for delta in deltas:
                if len(tokens := [*tokens, delta.token_ids]) == most:
                    break
        return tokens

    def call(number):
        row, most = rows[number % 5], 2 if number % 2 else None
        if number % 3:
            return [delta.token_ids for delta in islice(llm.deltas([row]), most)]
        return asyncio.run(in_a_task(row, most))

    monkeypatch.setattr(loop, "UNREAD_STEPS", 1)
    with ThreadPoolExecutor(8) as threads:
        for number, deltas in enumerate(threads.map(call, range(30), timeout=600)):
            tokens, want = list(chain.from_iterable(deltas)), alone[number % 5]
            assert tokens and tokens == (want[: len(tokens)] if number % 2 else want), number
    llm._loop._worker.submit(int).result()
    assert is_idle(llm) and not llm._loop._clients


def traced(call, interrupt_at=None):
    """Counts the runs of each line of the engine. `interrupt_at` is a line, and the run of it that Ctrl-C meets."""
    runs = Counter()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if ("/dsv2/engine/" not in file and "/dsv2/llm/" not in file) or "/tests/" in file:
            return None
        if event == "line":
            runs[line := (file, frame.f_lineno)] += 1
            if (line, runs[line]) == interrupt_at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)
    return runs


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
# An interrupt within a generator that is being dropped is reported by Python, and goes no further.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_every_line_leaves_a_paused_stream_and_the_next_call_right(llm, stride):
    paused = {"prompt": ids(5), "max_tokens": 9, "presence_penalty": 1, **GREEDY}
    extras = {"min_tokens": 2, "top_logprobs": 1, "prompt_logprobs": 1, "response_format": {"type": "json_object"}}
    rows = [{"prompt": ids(66), "max_tokens": 3, **GREEDY}, {"prompt": ids(4), "max_tokens": 2, "seed": 1, **extras}]
    [want], others = llm.generate([paused]), llm.generate(rows)
    assert_greedy(llm.model, ids(66), others[0])

    def trial(interrupt_at, threads):
        stream = llm.deltas([paused])
        deltas = [next(stream)]
        runs = traced(lambda: llm.generate(rows), interrupt_at)
        # In another thread, which anything left locked would stop.
        rest, again = threads.submit(lambda: (llm.generate(rows), list(stream))[::-1]).result(timeout=60)
        assert [token for delta in deltas + rest for token in delta.token_ids] == want.token_ids, interrupt_at
        assert again == others and is_idle(llm), interrupt_at
        return runs

    with ThreadPoolExecutor(1) as threads:
        lines = list(trial(None, threads).items())[::stride]
        interrupted = [trial((line, (runs + 1) // 2), threads) is None for line, runs in lines]
    assert len(lines) > 600 / stride and sum(interrupted) > 0.9 * len(lines)


def test_a_cache_that_fails_to_grow_fails_only_the_request_that_needed_it(llm, whole, monkeypatch):
    def limited(model, count, cache_dtype):
        if count > 8:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return new_pages(model, count, cache_dtype)

    monkeypatch.setattr(runner, "new_pages", limited)
    monkeypatch.setattr(sizing, "SMALLEST", 8)
    monkeypatch.setattr(engine_of(llm), "plan", replace(engine_of(llm).plan, fixed=None))
    stream = llm.stream(PROMPT, **SEEDED)
    text = next(stream)
    with pytest.raises(dsv2.Error, match="Out of memory"):
        llm.generate([ids(600)], max_tokens=1)
    assert text + "".join(stream) == whole.text
    assert llm.generate([PROMPT], **SEEDED) == [whole]


def test_a_device_error_that_shows_when_a_step_is_read_goes_to_that_steps_requests(llm, whole, monkeypatch):
    def read_tokens(own, step):
        if any(sequence.request.prompt == [7, 7] for sequence in step.rows):
            raise jax.errors.JaxRuntimeError("INTERNAL: The kernel faulted")
        return read(own, step)

    read = runner.Runner.read_tokens
    monkeypatch.setattr(runner.Runner, "read_tokens", read_tokens)
    stream = llm.stream(PROMPT, **SEEDED)
    text = next(stream)
    with pytest.raises(dsv2.Error, match="faulted"):
        llm.generate([[7, 7]], max_tokens=5)
    assert text + "".join(stream) == whole.text


def test_a_leader_refuses_a_call_under_other_kernels_than_its_own(llm, whole, monkeypatch):
    async def generate():
        return await asyncio.wait_for(llm.agenerate([PROMPT], **SEEDED), 60)

    monkeypatch.setattr(loop, "spans_hosts", lambda mesh: True)
    monkeypatch.setattr(loop, "from_first_host", list)
    with llm.lead():
        with use_kernels("sample=-xla"), pytest.raises(dsv2.Error, match="choice of kernels"):
            asyncio.run(generate())
        assert asyncio.run(generate()) == [whole]
