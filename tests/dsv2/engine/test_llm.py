"""What `LLM` computes: the same tokens as transformers, and as each prompt alone, however the work is cut up."""

import tracemalloc
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2.engine import programs, runner, sizing
from dsv2.engine.scheduler import Scheduler
from dsv2.model import new_pages
from dsv2_kernels.routing import Route
from dsv2_platforms import use_kernels
from tests.checkpoints import CHECKPOINTS, DENSE, SPARSE, expected
from tests.models import load, logits_of

GREEDY = {"temperature": 0, "stop_tokens": ()}
slow = pytest.mark.slow


def ids(length, seed=0):
    return np.random.default_rng([length, seed]).integers(5, 100, length).tolist()


def assert_greedy(model, prompt, done):
    """Against one plain pass of the model over the whole text, which has no cache, batch or chunks."""
    text = prompt + done.token_ids
    logits = np.asarray(logits_of(model, np.pad([text], ((0, 0), (0, 384 - len(text))))))
    logprobs = np.asarray(jax.nn.log_softmax(logits))[0, len(prompt) - 1 : len(text) - 1]
    assert done.token_ids == logprobs.argmax(-1).tolist()
    np.testing.assert_allclose(done.logprobs, logprobs.max(-1), atol=1e-4)


def assert_transformers_tokens(llm, name):
    want = expected(name)
    prompts = [tokens[:length] for tokens, length in zip(want["tokens"], want["prompt_lengths"], strict=True)]
    assert [done.token_ids for done in llm.generate(prompts, max_tokens=16, **GREEDY)] == want["greedy"].tolist()


def test_greedy_tokens_are_those_of_transformers(llm):
    assert_transformers_tokens(llm, "v2-lite")


@slow
@pytest.mark.parametrize("name", DENSE + SPARSE)
def test_every_kind_of_checkpoint_gives_the_tokens_of_transformers(name):
    assert_transformers_tokens(dsv2.LLM(CHECKPOINTS / name, dtype="float32", step_tokens=24), name)


@slow
@pytest.mark.parametrize("route", ["masked", "mqa"])
def test_a_route_given_to_llm_overrides_the_models(route):
    llm = dsv2.LLM(load("v3.2"), route=route, step_tokens=40, max_batch=2)
    assert_transformers_tokens(llm, "v3.2")
    assert {shape.plan.route for shape in llm._engine._runner.programs if shape.plan} == {Route(route)}
    assert llm.model.route.force is None


@slow
@pytest.mark.parametrize(("name", "mesh"), [("v2", "tensor=2,expert=2"), ("v3.2", "tensor=4")])
def test_a_mesh_gives_the_tokens_of_one_device(name, mesh):
    assert_transformers_tokens(dsv2.LLM(CHECKPOINTS / name, dtype="float32", mesh=mesh, step_tokens=128), name)


def test_lengths_around_a_page_in_one_batch(llm):
    prompts = [ids(length) for length in (1, 63, 64, 65, 300)]
    for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=5, **GREEDY), strict=True):
        assert (len(done.token_ids), done.finish_reason, done.prompt_tokens) == (5, "length", len(prompt))
        assert_greedy(llm.model, prompt, done)


REQUESTS = st.lists(
    st.tuples(st.integers(0, 1), st.integers(0, 200), st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=7
)


def check_mix(llm, requests):
    rows = [{"prompt": ids(200, stem)[:shared] + ids(own), "max_tokens": new} for stem, shared, own, new in requests]
    for row, done in zip(rows, llm.generate(rows, **GREEDY), strict=True):
        assert len(done.token_ids) == row["max_tokens"]
        assert_greedy(llm.model, row["prompt"], done)
    assert llm._engine.pool.free == llm._engine.pool.count


@settings(max_examples=12, deadline=None, derandomize=True)
@given(requests=REQUESTS)
def test_any_mix_gives_what_each_prompt_gives_alone(llm, requests):
    check_mix(llm, requests)


@slow
@settings(max_examples=8, deadline=None, derandomize=True)
@given(requests=REQUESTS, step=st.integers(1, 200), cache=st.integers(340, 1000), batch=st.integers(1, 8))
def test_so_it_does_for_any_chunk_size_and_cache_size(llm, requests, step, cache, batch):
    check_mix(dsv2.LLM(llm.model, step_tokens=step, cache_tokens=cache, max_batch=batch), requests)


def test_a_full_cache_preempts_and_resumes(llm, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: (preempted.append(1), preempt(self)))
    prompts = [ids(60, seed) for seed in range(4)]
    for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=150, **GREEDY), strict=True):
        assert_greedy(llm.model, prompt, done)
    assert preempted


def test_a_repeated_prompt_is_not_computed_again(llm):
    prompt = ids(150, seed=77)
    first, again = (llm.generate([prompt], max_tokens=4, **GREEDY)[0] for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, 149)
    assert_greedy(llm.model, prompt, again)


def test_a_chat_reuses_its_earlier_turns(llm):
    messages = [{"role": "user", "content": "Tell me, at some length, all that you know about latent attention. " * 2}]
    first = llm.chat(messages, max_tokens=4)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Go on."}]
    assert llm.chat(messages, max_tokens=4).cached_tokens >= first.prompt_tokens > 64


def test_a_seeded_request_does_not_depend_on_its_batch(llm):
    row = {"prompt": ids(20), "seed": 2**63 + 5, "temperature": 1.5, "top_k": 50, "top_p": 0.9}
    others = [{"prompt": ids(30 + i), "temperature": i} for i in range(5)]
    [alone] = llm.generate([row], max_tokens=20, stop_tokens=())
    crowd = llm.generate([*others, row, row | {"seed": 5}], max_tokens=20, stop_tokens=())
    assert crowd[-2].token_ids == alone.token_ids != crowd[-1].token_ids


def test_unseeded_requests_draw_differently(llm):
    first, second = llm.generate([ids(9)] * 2, temperature=2, top_p=1, max_tokens=20, stop_tokens=())
    assert first.token_ids != second.token_ids


def test_each_cut_reaches_the_sampler(llm):
    cuts = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {}]
    rows = [{"prompt": ids(9)} | cut for cut in cuts]
    greedy, by_k, by_p, free = llm.generate(rows, temperature=3, top_p=1, seed=0, max_tokens=12, stop_tokens=())
    assert greedy.token_ids == by_k.token_ids == by_p.token_ids != free.token_ids


def test_nothing_compiles_after_warm_up(llm, compilations):
    for length in (1, 2, 47, 49, 130, 130, 500):
        llm.generate([ids(length)] * (length % 5 + 1), max_tokens=3, temperature=length / 100, top_k=length, seed=1)
    assert compilations == []
    jax.jit(lambda: 1)()
    assert compilations  # The listener does hear.


@slow
def test_nothing_compiles_after_warm_up_whichever_route_a_length_takes(compilations):
    llm = dsv2.LLM(load("v3.2"), max_batch=2, step_tokens=80, max_context=200)
    llm.warm_up()
    compilations.clear()
    for length in (2, 12, 13, 64, 65, 81, 190):
        llm.generate([ids(length), ids(3)][: length % 2 + 1], max_tokens=3)
    assert compilations == []


@slow
def test_an_adapter_takes_effect_in_the_next_call():
    model, prompt = load("v2-lite"), ids(100)
    llm = dsv2.LLM(model, max_batch=1, step_tokens=128)
    [before] = llm.generate([prompt], max_tokens=6, **GREEDY)
    attention, hidden = model.layers[1].self_attn, model.config.hidden_size
    width = attention.o_proj.weight.shape[1]
    attention.o_proj = nnx.LoRA(
        width, 4, hidden, base_module=attention.o_proj, b_initializer=nnx.initializers.normal(1), rngs=nnx.Rngs(0)
    )
    [adapted] = llm.generate([prompt], max_tokens=6, **GREEDY)
    assert_greedy(model, prompt, adapted)
    assert before.token_ids != adapted.token_ids


@contextmanager
def scaled(weight, factor):
    original = weight[...]
    weight[...] = original * factor
    try:
        yield
    finally:
        weight[...] = original


def test_a_changed_weight_takes_effect_even_on_a_cached_prefix(llm):
    [before] = llm.generate([ids(100)], max_tokens=6, **GREEDY)
    with scaled(llm.model.layers[0].self_attn.kv_a_proj_with_mqa.weight, -1):
        [after] = llm.generate([ids(100)], max_tokens=6, **GREEDY)
        assert_greedy(llm.model, ids(100), after)
    assert after.token_ids != before.token_ids


def test_a_broken_weight_is_an_error_and_not_text(llm):
    with scaled(llm.model.norm.weight, jnp.nan), pytest.raises(dsv2.Error, match="not finite"):
        llm.generate([ids(5)], max_tokens=1)
    assert_greedy(llm.model, ids(5), llm.generate([ids(5)], max_tokens=1, **GREEDY)[0])


def test_a_choice_of_kernels_takes_effect_on_an_existing_llm(llm, compilations):
    with use_kernels("sample=-xla"), pytest.raises(dsv2.Error, match="sample"):
        llm.generate([[5]], max_tokens=1)
    compilations.clear()
    assert llm.generate([[5]], max_tokens=1) and not compilations


def test_an_answer_ends_where_the_cache_does(llm):
    [done] = llm.generate([ids(508)], max_tokens=10**9, **GREEDY)
    assert (len(done.token_ids), done.finish_reason) == (5, "length")


@slow
def test_an_answer_ends_where_the_context_does(llm):
    [done] = dsv2.LLM(llm.model, max_context=8, max_batch=1).generate([ids(8)], **GREEDY)
    assert (len(done.token_ids), done.finish_reason) == (1, "length")


@slow
def test_the_cache_grows_with_the_work(llm, monkeypatch):
    monkeypatch.setattr(sizing, "SMALLEST", 1)
    growing = dsv2.LLM(llm.model)
    for length, pages in ((10, 1), (200, 4), (10, 4)):
        assert_greedy(llm.model, ids(length), growing.generate([ids(length)], max_tokens=3, **GREEDY)[0])
        assert growing._engine.pool.count == pages


def test_an_accelerators_decode_step_in_one_program_gives_the_same_tokens(llm, monkeypatch):
    monkeypatch.setattr(programs, "runs_as_one_program", lambda shape, platform: shape.plan is None)
    whole = dsv2.LLM(llm.model, max_batch=4, cache_tokens=512)
    whole._engine._buckets = llm._engine._buckets
    for prompt, done in zip([[7], [9]], whole.generate([[7], [9]], max_tokens=70, **GREEDY), strict=True):
        assert_greedy(llm.model, prompt, done)
    assert [type(program) for program in whole._engine._runner.programs.values()] == [jax.stages.Compiled]


def test_the_cache_is_never_copied(llm, monkeypatch):
    def addresses(pages):
        return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(pages)]

    def spy(*arguments):
        made.extend(addresses(pages := new_pages(*arguments)))
        return pages

    made = []
    monkeypatch.setattr(runner, "new_pages", spy)
    llm._engine._intact = False  # As after an interrupt: the next call allocates anew.
    for _ in range(2):  # The second copies a page.
        llm.generate([ids(100)], max_tokens=3)
    assert addresses(llm._engine._runner._pages) == made


def test_a_stream_follows_a_choice_of_kernels_made_on_its_way(llm):
    stream = llm.stream([5], max_tokens=100, seed=1, temperature=1, stop_tokens=())
    next(stream)
    with use_kernels("sample=-xla"), pytest.raises(dsv2.Error, match="sample"):
        list(stream)


def test_ten_times_the_prompts_take_ten_times_the_steps_and_no_more_memory(llm):
    def work(count):
        def answers():
            sampling = llm._intake.sampling({"max_tokens": 3, **GREEDY})
            return (llm._intake.answer(ids(20 + seed % 20, seed), sampling) for seed in range(count))

        tracemalloc.start()
        try:
            steps = sum(1 for _ in llm._engine.run(answers(), sizing.Demand.of(answers())))
            return steps, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (few_steps, few_bytes), (many_steps, many_bytes) = work(40), work(400)
    assert 9 * few_steps <= many_steps <= 11 * few_steps
    assert many_bytes < 1.5 * few_bytes


def test_a_short_tail_after_a_cached_prefix_runs_as_a_decode_step(llm, monkeypatch):
    stem, shapes, launch = ids(126, seed=31), [], runner.Runner.launch
    llm.generate([stem], max_tokens=1)
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: shapes.append(given[3]) or launch(*given))
    for tails in ([[7, 8, 9, 10]], [[11, 12], [13, 14]]):  # Across a page's end; then two requests in one step.
        prompts = [stem + tail for tail in tails]
        for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=5, **GREEDY), strict=True):
            assert done.cached_tokens == 126
            assert_greedy(llm.model, prompt, done)
    assert shapes and all(shape.plan is None for shape in shapes)
