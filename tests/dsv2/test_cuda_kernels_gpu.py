"""The model and the engine with the CUDA kernels, against the portable tier. Weights are random."""

import functools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.bench.models import random_model
from dsv2.presets import PRESETS
from dsv2_platforms import Sm, describe, watch_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::dsv2_platforms.KernelFallbackWarning")]
VOCAB, LONGEST = 4096, 768
GREEDY = {"temperature": 0.0, "stop_tokens": []}


def config_of(kind):
    """Attention has its real widths, which the kernels insist on. The rest is small, and so quick to probe."""
    small = {"vocab_size": VOCAB, "hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256}
    if kind != "sparse":
        return replace(PRESETS["v2-lite"].with_layers(9 if kind == "deep" else 3), **small)
    config = PRESETS["v3.2"].with_layers(4)
    indexer = replace(config.indexer, topk=128, layers=(True, False, False, False))
    router = replace(config.router, scale=0.5)  # So that a near tie between two experts moves a token only a little.
    return replace(config, **small, num_attention_heads=32, indexer=indexer, router=router)


def take_near_ties_out(indexer):
    """Random scores tie so nearly that rounding changes the keys chosen, and with them the logits by 0.3.

    Here a key is the sign of one of its token's features, so scores tie exactly or not at all. Each query takes the
    earliest keys of the sign that it prefers.
    """
    indexer.wk.weight[...] = 1024 * indexer.wk.weight[...].at[:-1].set(0).at[:, 1:].set(0)
    indexer.k_norm.weight[...] = indexer.k_norm.weight[...].at[:-1].set(0)  # The last dimension is not rotated.


@functools.cache
def model_of(kind):
    if kind == "int4":
        return random_model(kind, config_of(kind), quantize=kind)
    model = dsv2.Model(config_of(kind), dtype="float16" if kind == "float16" else "bfloat16", rngs=nnx.Rngs(0))
    for layer in model.layers:  # Even attention would average the context away, and hide a fault in it.
        queries = layer.self_attn.q_proj if kind != "sparse" else layer.self_attn.q_b_proj
        queries.weight[...] *= 1.5
    if kind == "sparse":
        take_near_ties_out(model.layers[0].self_attn.indexer)
    return model


@jax.jit
def _logprobs(model, tokens):
    return jax.nn.log_softmax(model(tokens[None])[0])


def portable_logprobs(model, tokens):
    with dsv2.use_kernels("xla"):
        return np.asarray(_logprobs(model, np.pad(tokens, (0, LONGEST - len(tokens)))))[: len(tokens)]


def errors(model, prompt, done):
    """For each new token, how far its log-probability is from the portable tier's."""
    want = portable_logprobs(model, [*prompt, *done.token_ids])[len(prompt) - 1 : -1]
    return np.abs(want[np.arange(len(want)), done.token_ids] - done.logprobs)


def assert_small(*answers):
    """Logits have deviation 1. A near tie in a router may fall either way and move a few tokens more."""
    medians, largest = [np.median(each) for each in answers], np.quantile(np.concatenate(answers), 0.9)
    print(f"worst median {max(medians):.3f}, 90th percentile {largest:.3f}")
    assert max(medians) < 0.1 and largest < 0.2


def check(model, prompts, answers):
    assert_small(*(errors(model, prompt, done) for prompt, done in zip(prompts, answers, strict=True)))


def draw(seed, *lengths):
    rng = np.random.default_rng(seed)
    return [rng.integers(VOCAB, size=length).tolist() for length in lengths]


def one_sequences_attention(kind):
    if kind == "sparse":
        return "index_topk", "mla_absorb", "sparse_mla", "value_up"
    return ("mla_attend",) if describe().sm >= Sm(9, 0) else ("mla_absorb", "mla_decode", "value_up")


def assert_ours(served, *operations):
    assert {each.operation for each in served if each.candidate != "xla"} >= set(operations)


@pytest.mark.parametrize(("kind", "route"), [("dense", None), ("sparse", "mqa"), ("sparse", "masked")])
def test_a_users_own_loop(kind, route):
    model, [tokens] = nnx.clone(model_of(kind)), draw(0, 330)
    want = portable_logprobs(model, tokens)
    model.route = type(model.route).parse(route)
    with watch_kernels() as served:
        whole = np.asarray(_logprobs(model, np.array(tokens)))
        cache, steps = model.new_cache(1, LONGEST), []
        for part in np.reshape(tokens[:300], (2, 1, 150)):
            _, cache = jax.jit(dsv2.Model.prefill)(model, part, np.array([150]), cache)
        decode = jax.jit(dsv2.Model.decode, donate_argnames="cache").lower(model, np.array([0]), cache).compile()
        for token in tokens[300:]:
            logits, cache = decode(model, np.array([token]), cache)
            steps.append(jax.nn.log_softmax(logits[0]))
    assert_small(np.abs(whole - want).max(-1) / 2, np.abs(np.stack(steps) - want[300:]).max(-1) / 2)
    assert_ours(served, "project", "choose_experts", "experts", *one_sequences_attention(kind))
    if kind == "dense":  # The norm of the first layer reads XLA's embedding, and XLA reads the last kernel's logits.
        assert re.findall(r"early_start = (\w+)", decode.as_text()).count("false") == 1


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_one_sequence_in_bursts_and_then_from_the_prefix_cache(kind):
    model, [first, tail, other] = model_of(kind), draw(1, 400, 21, 400)
    with watch_kernels() as served:
        llm = dsv2.LLM(model, cache_tokens=4096, max_context=LONGEST)
        [done] = llm.generate([first], max_tokens=70, **GREEDY)
        check(model, [first], [done])
        prompts = [first, first + done.token_ids + tail]
        answers = [
            llm.generate([prompt], max_tokens=40, seed=1, temperature=0.8, stop_tokens=[])[0] for prompt in prompts
        ]
    check(model, prompts, answers)
    assert [done.cached_tokens >= 384 for done in answers] == [True, True]
    assert_ours(served, "project", "experts", "sample", *one_sequences_attention(kind))
    with pytest.raises(AssertionError):  # The check does see the context.
        check(model, [other[:-1] + first[-1:]], [done])


def test_short_prompts_in_a_step_of_three_parts():
    model, prompts = model_of("deep"), draw(5, 2, 9, 20)
    llm = dsv2.LLM(model, cache_tokens=4096, max_context=LONGEST)
    check(model, prompts, llm.generate(prompts, max_tokens=20, **GREEDY))


@pytest.mark.parametrize("length", [20, 300])
def test_a_change_that_is_seen_only_after_the_launch_takes_effect(length):
    model, [prompt] = nnx.clone(model_of("deep")), draw(7, length)
    llm = dsv2.LLM(model, cache_tokens=4096, max_context=LONGEST)
    for _ in range(2):
        [before] = llm.generate([prompt], max_tokens=20, **GREEDY)
    weight = model.layers[0].self_attn.kv_a_proj_with_mqa.weight
    weight[...] = -weight[...]  # The model that this one was cloned from keeps the old array alive.
    check(model, [prompt], llm.generate([prompt], max_tokens=20, **GREEDY))
    with pytest.raises(AssertionError):
        check(model, [prompt], [before])


@pytest.mark.parametrize("kernels", ["", "mla_prefill=-cuda_wgmma"])  # Each has to work inside a graph's loop.
def test_a_prefill_after_several_chunks_of_cached_context(kernels):
    model, [stem, *tails] = model_of("dense"), draw(6, 600, 100, 110, 120)
    with dsv2.use_kernels(kernels):
        llm = dsv2.LLM(model, cache_tokens=4096, max_context=LONGEST, step_tokens=128, max_batch=1)
        answers = [llm.generate([stem + tail], max_tokens=20, **GREEDY)[0] for tail in tails]
    check(model, [stem + tail for tail in tails], answers)
    assert [done.cached_tokens for done in answers] == [0, 600, 600]


@pytest.mark.parametrize("kind", ["dense", "sparse", "float16", "int4"])
def test_a_batch_of_uneven_prompts(kind):
    model, prompts = model_of(kind), draw(2, 1, 63, 64, 65, 300, 700, *range(20, 420, 20))
    rows = [{"prompt": prompt, "max_tokens": 24 + 3 * (number % 9)} for number, prompt in enumerate(prompts)]
    with watch_kernels() as served:
        answers = dsv2.LLM(model, cache_tokens=16384, max_context=LONGEST).generate(rows, **GREEDY)
    check(model, prompts, answers)
    assert_ours(served, "mla_absorb", "value_up", "experts")


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_fp8_cache(kind):
    prompts = draw(4, 1, 65, 400)
    llm = dsv2.LLM(model_of(kind), cache_dtype="fp8", cache_tokens=4096, max_context=LONGEST, max_batch=4)
    with watch_kernels() as served:
        answers = llm.generate(prompts, max_tokens=40, **GREEDY)
    with dsv2.use_kernels("xla"):
        scores = llm.score(prompts, [done.token_ids for done in answers])
    assert_small(*(np.abs(np.subtract(a.logprobs, b.logprobs)) for a, b in zip(answers, scores, strict=True)))
    assert_ours(served, "mla_absorb", "mla_decode" if kind == "dense" else "sparse_mla")


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_requests_that_are_pre_empted(kind):
    model, prompts = model_of(kind), draw(3, 120, 120, 120, 120)
    llm = dsv2.LLM(model, cache_tokens=832, max_context=LONGEST)  # The prompts fit together, but their answers do not.
    check(model, prompts, llm.generate(prompts, max_tokens=200, **GREEDY))
    assert llm.stats().preemptions > 0
