"""What `LLM` computes: the same tokens as transformers, and as each prompt alone, however the work is cut up."""

import gc
import tracemalloc
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import accumulate

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.compilation_cache import compilation_cache

import dsv2
from dsv2.engine import programs, runner, sizing
from dsv2.engine.programs import Job
from dsv2.engine.scheduler import Kind, Scheduler
from dsv2.engine.shapes import BURST
from dsv2.model import new_pages
from dsv2_kernels.routing import Route
from dsv2_platforms import use_kernels
from tests.checkpoints import CHECKPOINTS, expected
from tests.engines import GREEDY, assert_greedy, engine_of, ids, is_idle, scaled
from tests.models import load

slow = pytest.mark.slow


def assert_transformers_tokens(llm, name):
    want = expected(name)
    prompts = [tokens[:length] for tokens, length in zip(want["tokens"], want["prompt_lengths"], strict=True)]
    assert [done.token_ids for done in llm.generate(prompts, max_tokens=16, **GREEDY)] == want["greedy"].tolist()


def test_greedy_tokens_are_those_of_transformers(llm):
    assert_transformers_tokens(llm, "v2-lite")


@slow
@pytest.mark.parametrize("name", ["youtu", "glm-5.2"])
def test_a_tied_head_and_layers_that_share_an_indexer_give_the_tokens_of_transformers(name):
    """The model's own tests cover every checkpoint. These are the ones whose stages the engine chains differently."""
    assert_transformers_tokens(dsv2.LLM(CHECKPOINTS / name, dtype="float32", step_tokens=24, max_batch=2), name)


@slow
@pytest.mark.parametrize("route", ["masked", "mqa"])
def test_a_route_given_to_llm_overrides_the_models(route):
    llm = dsv2.LLM(load("v3.2"), route=route, step_tokens=40, max_batch=2)
    assert_transformers_tokens(llm, "v3.2")
    assert {
        shape.plan.route for shape in engine_of(llm)._runner.programs.shapes(Job.STEP) if shape.kind is Kind.PREFILL
    } == {Route(route)}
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
    assert is_idle(llm)


@settings(max_examples=8)
@given(requests=REQUESTS)
def test_any_mix_gives_what_each_prompt_gives_alone(llm, requests):
    check_mix(llm, requests)


@slow
@pytest.mark.parametrize(("step", "cache", "batch"), [(7, 340, 1), (150, 1000, 6)])
def test_so_it_does_with_other_chunk_and_cache_sizes(llm, step, cache, batch):
    """Each size is compiled anew, so drawing them at random is left to the scheduler's tests."""
    other = dsv2.LLM(llm.model, step_tokens=step, cache_tokens=cache, max_batch=batch)

    @settings(max_examples=4)
    @given(requests=REQUESTS)
    def check(requests):
        check_mix(other, requests)

    check()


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
    everything = {"min_p": 0.1, "logit_bias": {7: 1}, "min_tokens": 2, "top_logprobs": 2, "prompt_logprobs": 1}
    for length in (1, 2, 130):
        llm.generate([ids(length)] * (length % 5 + 1), max_tokens=3, **everything)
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


def test_a_short_prompt_with_settings_samples_from_its_last_row(llm):
    rows = [{"prompt": [11, 12], "logit_bias": {7: 100}}, {"prompt": [13, 14], "logit_bias": {9: 100}}]
    assert [done.token_ids for done in llm.generate(rows, max_tokens=3, **GREEDY)] == [[7] * 3, [9] * 3]


def test_a_changed_weight_takes_effect_even_on_a_cached_prefix(llm):
    [before] = llm.generate([ids(100)], max_tokens=6, **GREEDY)
    with scaled(llm.model.layers[0].self_attn.kv_a_proj_with_mqa.weight, -1):
        [after] = llm.generate([ids(100)], max_tokens=6, **GREEDY)
        assert_greedy(llm.model, ids(100), after)
    assert after.token_ids != before.token_ids


@pytest.mark.parametrize("deleted", [False, True])
def test_a_step_launched_before_a_change_was_seen_leaves_no_trace(llm, monkeypatch, deleted):
    """The old array lives on, as after an optimiser's step, which may also have deleted it."""
    weight, prompt, launch = llm.model.layers[1].self_attn.kv_a_proj_with_mqa.weight, ids(100), runner.Runner.launch
    with scaled(weight, 1):
        for _ in range(3):
            llm.generate([prompt], max_tokens=1)
        old, before, launched = weight.get_raw_value(), llm.stats(), []
        weight[...] = -old
        if deleted:
            old.delete()

        def spy(runner, *given):
            launched.append(any(array is old for array in runner.weights))
            return launch(runner, *given)

        monkeypatch.setattr(runner.Runner, "launch", spy)
        [done] = llm.generate([prompt], max_tokens=6, **GREEDY)
        assert launched[0] and not any(launched[1:])
        assert_greedy(llm.model, prompt, done)
    after = llm.stats()
    assert done.cached_tokens == after.cached_tokens - before.cached_tokens == 0
    assert (after.prompt_tokens - before.prompt_tokens, after.generated_tokens - before.generated_tokens) == (100, 6)


def test_a_model_that_changes_before_every_call_wastes_one_step_at_most(llm, monkeypatch):
    launches, launch = [], runner.Runner.launch
    for _ in range(3):
        llm.generate([ids(9)], max_tokens=1)
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: launches.append(1) or launch(*given))
    with ExitStack() as changes:  # Which keep the old arrays alive.
        for _ in range(4):
            changes.enter_context(scaled(llm.model.norm.weight, 2))
            llm.generate([ids(9)], max_tokens=1)
    assert len(launches) == 4 + 1


def test_a_touch_that_changes_nothing_keeps_the_prefix_cache(llm, monkeypatch):
    for _ in range(3):
        llm.generate([ids(100)], max_tokens=1)
    monkeypatch.setattr(llm.model, "norm", nnx.clone(llm.model.norm))
    assert llm.generate([ids(100)], max_tokens=1)[0].cached_tokens == 99


@slow
def test_a_users_module_that_was_taken_out_never_runs_again():
    class Counted(nnx.Module):
        def __call__(self, rows):
            jax.debug.callback(lambda: calls.append(1))
            return rows

    calls, llm = [], dsv2.LLM(CHECKPOINTS / "v2-lite", dtype="float32", max_batch=1)
    norm = llm.model.norm
    llm.model.norm = nnx.Sequential(norm, Counted())
    for _ in range(3):
        llm.generate([ids(9)], max_tokens=1)
    llm.model.norm = norm
    llm.generate([ids(9)], max_tokens=1)
    jax.effects_barrier()
    assert len(calls) == 3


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
    growing = dsv2.LLM(llm.model, max_batch=1)
    for length, pages in ((10, 1), (200, 4), (10, 4)):
        assert_greedy(llm.model, ids(length), growing.generate([ids(length)], max_tokens=3, **GREEDY)[0])
        assert growing.stats().cache_tokens == 64 * pages


def test_an_accelerators_decode_step_in_one_program_gives_the_same_tokens(llm, monkeypatch):
    monkeypatch.setattr(programs, "runs_as_one_program", lambda shape, platform: shape.kind is Kind.DECODE)
    whole = dsv2.LLM(llm.model, max_batch=4, cache_tokens=512)
    engine_of(whole).buckets = engine_of(llm).buckets
    for prompt, done in zip([[7], [9]], whole.generate([[7], [9]], max_tokens=70, **GREEDY), strict=True):
        assert_greedy(llm.model, prompt, done)
    assert [type(program) for program in engine_of(whole)._runner.programs.ready.values()] == [jax.stages.Compiled]
    rows = [{"prompt": [7], "presence_penalty": 1, "max_tokens": 70}, {"prompt": [9], "max_tokens": 80}]
    assert whole.generate(rows, **GREEDY) == llm.generate(rows, **GREEDY)


@pytest.fixture
def no_cache_on_disk():
    """On a CPU, unlike a GPU, a program that came from the cache loses its kernels when it is serialised again."""
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", enabled)
    compilation_cache.reset_cache()


@slow
def test_a_gpus_short_prefill_with_a_program_for_each_layer_gives_the_same_tokens(monkeypatch, no_cache_on_disk):
    monkeypatch.setattr(programs, "runs_as_graphs", lambda shape, platform, mesh: True)
    llm = dsv2.LLM(CHECKPOINTS / "youtu", dtype="float32", max_batch=2)
    assert_transformers_tokens(llm, "youtu")
    chains = [step.args[0] for step in engine_of(llm)._runner.programs.ready.values()]
    assert chains and all(len(set(chain)) == 2 + len(llm.model.layers) for chain in chains)


@slow
def test_a_gpus_bursts_that_loop_on_the_device_give_the_same_tokens(monkeypatch):
    monkeypatch.setattr(programs, "runs_as_one_program", lambda shape, platform: shape.kind is Kind.DECODE)
    monkeypatch.setattr(programs, "runs_whole_bursts", lambda shape, platform, mesh: shape.kind is Kind.DECODE)
    llm, steps, launch = dsv2.LLM(CHECKPOINTS / "v2-lite", dtype="float32", max_batch=2), set(), runner.Runner.launch
    engine_of(llm).buckets = replace(engine_of(llm).buckets, burst=BURST)
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: steps.add(given[2].steps) or launch(*given))
    prompts = [ids(50), ids(7)]
    for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=28, **GREEDY), strict=True):
        assert_greedy(llm.model, prompt, done)
    assert steps == {1, 2, 4, 8}


@slow
def test_a_gpus_short_prompt_in_three_parts_gives_the_same_tokens(monkeypatch):
    monkeypatch.setattr(programs, "runs_as_one_program", lambda shape, platform: shape.kind is Kind.DECODE)
    monkeypatch.setattr(programs, "prompt_cuts", lambda config, shape, platform, mesh: [1, 2])
    config = replace(load("v2-lite").config, num_hidden_layers=4, moe_layers=(False, True, True, True))
    llm = dsv2.LLM(dsv2.Model(config, dtype="float32", rngs=nnx.Rngs(0)), max_batch=4, max_context=64)
    engine_of(llm).buckets = replace(engine_of(llm).buckets, short_prefill=4)
    llm.warm_up()
    compiled, programs_used = llm.compile_seconds, set()
    launch = runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: programs_used.add(given[1]) or launch(*given))
    for prompts in ([ids(3)], [ids(2, 1), ids(2, 2)]):
        for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=6, **GREEDY), strict=True):
            assert_greedy(llm.model, prompt, done)
    assert programs_used == {programs.Job.PROMPT, programs.Job.STEP}
    assert llm.compile_seconds == compiled


def test_the_cache_is_never_copied(llm, monkeypatch):
    def addresses(pages):
        return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(pages)]

    def spy(*arguments):
        made.extend(addresses(pages := new_pages(*arguments)))
        return pages

    made = []
    monkeypatch.setattr(runner, "new_pages", spy)
    engine_of(llm)._consistent = False  # As after an interrupt: the next call allocates anew.
    for _ in range(2):  # The second copies a page.
        llm.generate([ids(100)], max_tokens=3)
    assert addresses(engine_of(llm)._runner._pages) == made


@slow
def test_a_stream_follows_a_choice_of_kernels_made_on_its_way(llm):
    stream = llm.stream([5], max_tokens=100, seed=1, temperature=1, stop_tokens=())
    next(stream)
    with use_kernels("sample=-xla"), pytest.raises(dsv2.Error, match="sample"):
        list(stream)


@slow
def test_ten_times_the_prompts_take_ten_times_the_steps_and_no_more_memory(llm, monkeypatch):
    steps, launch = Counter(), runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: steps.update(["all"]) or launch(*given))

    def work(count):
        steps.clear()
        tracemalloc.start()
        try:
            results = llm.results((ids(20 + seed % 20, seed) for seed in range(count)), max_tokens=3, **GREEDY)
            assert sum(len(done.token_ids) for [done] in results) == 3 * count
            return steps["all"], tracemalloc.get_traced_memory()[1]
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
    assert shapes and all(shape.kind is Kind.DECODE for shape in shapes)


def test_short_prompts_run_as_a_decode_step(llm, monkeypatch):
    shapes, launch = [], runner.Runner.launch
    monkeypatch.setattr(runner.Runner, "launch", lambda *given: shapes.append(given[3]) or launch(*given))
    for prompts in ([[7, 8, 9, 10]], [[11, 12], [13, 14]]):
        for prompt, done in zip(prompts, llm.generate(prompts, max_tokens=5, **GREEDY), strict=True):
            assert_greedy(llm.model, prompt, done)
    assert shapes and all(shape.kind is Kind.DECODE for shape in shapes)


@slow
def test_a_short_prompt_stays_a_prefill_for_a_model_that_cannot_decode():
    llm = dsv2.LLM(CHECKPOINTS / "v2-lite", dtype="float32", max_batch=4)
    engine_of(llm).buckets = replace(engine_of(llm).buckets, short_prefill=4)
    attention = llm.model.layers[0].self_attn
    attention.kv_a_layernorm = nnx.Sequential(attention.kv_a_layernorm)
    assert_greedy(llm.model, [5, 6, 7], llm.generate([[5, 6, 7]], max_tokens=1, **GREEDY)[0])


@slow
def test_quantised_weights_generate_what_their_plain_pass_gives():
    llm = dsv2.LLM(CHECKPOINTS / "v2-lite", dtype="float32", quantize="int4", max_batch=1)
    assert_greedy(llm.model, ids(9), llm.generate([ids(9)], max_tokens=5, **GREEDY)[0])


def test_tokens_make_no_work_for_the_garbage_collector(llm):
    """A full collection takes a tenth of a second once JAX is loaded, and each new object brings one nearer."""
    with closing(llm.deltas([[5]], max_tokens=400, **GREEDY)) as deltas:
        counts = {}
        for total in accumulate(len(delta.token_ids) for delta in deltas):
            if total // 100 in (0, 3) and total // 100 not in counts:
                counts[total // 100] = len(gc.get_objects())
    assert counts[3] - counts[0] < 100


def test_a_model_may_hold_random_keys():
    model = nnx.clone(load("v2-lite"))
    model.rngs = nnx.Rngs(0)
    [done] = dsv2.LLM(model, cache_tokens=512).generate([ids(9)], max_tokens=1, **GREEDY)
    assert_greedy(load("v2-lite"), ids(9), done)
