"""The measurements that dsv2 and vLLM share, on an engine whose times are known."""

import pytest

from scripts.peers import engines

WORK = engines.Workload(batches=[1, 3], context=10, steps=4, lengths=[7])


def test_a_step_and_a_first_token_are_timed_on_the_same_new_prompts_each_time(monkeypatch):
    clock, seen = [0], []

    def generate(prompts, count):
        seen.extend(map(tuple, prompts))
        clock[0] += sum(map(len, prompts)) + 100 * len(prompts) * (count - 1)
        return [[prompt[0]] * count for prompt in prompts]

    monkeypatch.setattr(engines.time, "perf_counter", lambda: clock[0])
    first = engines.measure(generate, WORK, 1000)
    assert first["seconds"] == {"decode 1x10": 100, "decode 3x10": 300, "prefill 7": 7}
    assert first["first_tokens"] == [prompt[0] for prompt in seen] and len(set(seen)) == len(seen)
    assert engines.measure(generate, WORK, 1000) == first


def test_an_engine_that_stops_early_is_not_timed():
    with pytest.raises(SystemExit, match="did not give 5 tokens"):
        engines.measure(lambda prompts, count: [[1]] * len(prompts), WORK, 1000)
