"""Each setting against transformers' answers, or against its formula in float64."""

import json
from collections import Counter

import numpy as np
import pytest

import dsv2
from dsv2.engine.logprobs import likeliest
from dsv2.engine.programs import Job
from dsv2.engine.runner import Runner
from tests.checkpoints import CHECKPOINTS
from tests.engines import GREEDY, ids, plain_logits, plain_logprobs

TRANSFORMERS = json.loads((CHECKPOINTS.parent / "settings.json").read_text())


def test_penalties_biases_and_min_tokens_give_the_tokens_of_transformers(llm):
    cases = TRANSFORMERS["greedy"]
    rows = [{"prompt": TRANSFORMERS["prompt"], "temperature": 0, **case["settings"]} for case in cases]
    assert [done.token_ids for done in llm.generate(rows)] == [case["tokens"] for case in cases]
    assert len({tuple(case["tokens"]) for case in cases}) == len(cases)


@pytest.mark.parametrize("case", TRANSFORMERS["kept"], ids=lambda case: str(case["settings"]))
def test_min_p_keeps_the_tokens_that_transformers_keeps(llm, case):
    draws = llm.generate([TRANSFORMERS["prompt"]], n=120, seed=0, max_tokens=1, **case["settings"])
    assert {done.token_ids[0] for done in draws} == set(case["tokens"])


def test_presence_and_frequency_count_the_answers_tokens_as_openai_does(llm):
    """Four long answers overflow the cache, so the counts must also survive pre-emption."""
    penalties, before = [(0.7, 0), (0, 0.3), (-0.5, 0.2), (2, -0.1)], llm.stats().preemptions
    rows = [{"prompt": ids(60, i), "presence_penalty": p, "frequency_penalty": f} for i, (p, f) in enumerate(penalties)]
    for row, done in zip(rows, llm.generate(rows, max_tokens=90, **GREEDY), strict=True):
        text, counts = row["prompt"] + done.token_ids, np.zeros(300)
        for logits, token in zip(plain_logits(llm.model, text)[59:], done.token_ids, strict=False):
            assert token == np.argmax(
                logits - row["presence_penalty"] * (counts > 0) - row["frequency_penalty"] * counts
            )
            counts[token] += 1
        raw = plain_logprobs(llm.model, text)[np.arange(59, 149), done.token_ids]
        np.testing.assert_allclose(done.logprobs, raw, atol=1e-4)
    assert llm.stats().preemptions > before


def test_a_request_with_no_such_setting_runs_one_program_and_draws_the_same_beside_one(llm, monkeypatch):
    jobs, launch = Counter(), Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *given: jobs.update([given[1]]) or launch(*given))
    row = {"prompt": ids(9), "temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 4, "max_tokens": 20}
    [alone] = llm.generate([row | {"min_p": 0, "repetition_penalty": 1, "logit_bias": {}, "top_logprobs": 0}])
    assert jobs.keys() == {Job.STEP} and alone.top_logprobs == [{}] * len(alone.token_ids)
    assert llm.generate([row, row | {"logit_bias": {7: 100}}])[0] == alone and jobs[Job.FORWARD]


def test_a_request_with_a_penalty_decodes_in_bursts_and_gets_the_tokens_of_single_steps(llm, monkeypatch):
    settings = {"temperature": 1.5, "seed": 2, "max_tokens": 70, "stop_tokens": (), "frequency_penalty": 0.7}
    jobs, launch = Counter(), Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *given: jobs.update([given[1]]) or launch(*given))
    in_bursts = llm.generate([ids(9), ids(30)], **settings)
    assert jobs[Job.FORWARD] < 25
    monkeypatch.setattr("dsv2.engine.scheduler.Scheduler._burst", lambda self: 1)
    stepwise = llm.generate([ids(9), ids(30)], **settings)
    assert [done.token_ids for done in stepwise] == [done.token_ids for done in in_bursts] and jobs[Job.FORWARD] > 70


def test_n_gives_each_prompts_answers_in_a_row_and_computes_the_prompt_once(llm):
    given, prompts = {"temperature": 2, "seed": 7, "max_tokens": 8, "stop_tokens": ()}, [ids(130, 5), ids(7)]
    answers = llm.generate(prompts, n=3, **given)
    assert [done.prompt_tokens for done in answers] == [130] * 3 + [7] * 3
    assert len({tuple(done.token_ids) for done in answers}) == 6
    assert answers[::3] == llm.generate(prompts, **given) and answers == llm.generate(prompts, n=3, **given)
    assert [done.cached_tokens >= 128 for done in answers[:3]] == [False, True, True]


def test_top_logprobs_are_the_likeliest_tokens_before_any_setting(llm):
    rows = [
        {"prompt": ids(9), "top_logprobs": 20, "logit_bias": {7: 100}},
        {"prompt": ids(9), "top_logprobs": 2},
        ids(9),
    ]
    *asked, unasked = llm.generate(rows, max_tokens=4, **GREEDY)
    for done, count in zip(asked, (20, 2), strict=True):
        for want, top in zip(plain_logprobs(llm.model, ids(9) + done.token_ids)[8:-1], done.top_logprobs, strict=True):
            assert list(top) == np.argsort(-want)[:count].tolist()
            np.testing.assert_allclose(list(top.values()), want[list(top)], atol=1e-4)
    assert unasked.top_logprobs is unasked.prompt_logprobs is None


def test_the_likeliest_of_a_large_vocabulary_are_found_wherever_they_lie():
    logits = np.random.default_rng(0).standard_normal((3, 5003), np.float32)
    logits[1, -25:] += 10
    logits[2] = logits[2].round()
    assert likeliest(logits).ids.tolist() == np.argsort(-logits, kind="stable")[:, :20].tolist()


def test_a_stop_string_counts_only_after_min_tokens(llm):
    [letter] = llm.tokenizer.encode("a", bos=False)
    given = {"logit_bias": {letter: 100}, "stop": "aa", "temperature": 0}
    assert [llm.generate([[5]], min_tokens=least, **given)[0].text for least in (0, 5)] == ["", "aaaa"]


def test_strings_among_stop_tokens_stop_the_answer_and_leave_the_models_own(llm):
    [letter], [end] = llm.tokenizer.encode("a", bos=False), llm.stop_tokens
    rows = [{"prompt": [5], "logit_bias": {token: 100}} for token in (letter, end)]
    by_text, by_token = llm.generate(rows, stop_tokens=["aaa"], temperature=0)
    assert (by_text.token_ids, by_text.text, by_token.token_ids) == ([letter] * 3, "", [end])


SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}


def assert_fits(text):
    answer = json.loads(text)
    assert answer.keys() == {"city", "days"} and answer["city"] in ("Oslo", "Lima") and 1 <= answer["days"] <= 9


@pytest.mark.parametrize("stop_tokens", [None, ()])
def test_random_weights_keep_to_a_schema(llm, stop_tokens):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    answers = llm.generate(["Hi"], n=6, temperature=2, seed=0, response_format=form, stop_tokens=stop_tokens)
    assert len({done.text for done in answers}) > 1
    for done in answers:
        assert done.finish_reason == "stop"
        assert_fits(done.text)


def test_a_grammar_that_gives_up_fails_its_own_request_only(llm, monkeypatch):
    def give_up(*_):
        raise dsv2.Error("The answer's grammar cannot go on")

    rows, given = [{"prompt": [5], "response_format": {"type": "json_object"}}, [6]], {"max_tokens": 5, **GREEDY}
    for method in ("bitmask", "consume"):
        with monkeypatch.context() as patch:
            patch.setattr(dsv2.text.Matcher, method, give_up)
            failed, other = llm.results(rows, **given)
        assert "cannot go on" in str(failed) and other == llm.generate([[6]], **given)
