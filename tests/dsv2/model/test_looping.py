"""`Model.decode_steps`, and what a user's compiled steps hold."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import new_pages
from dsv2.model.attention import Attention
from dsv2_kernels import sample
from dsv2_platforms.dispatch import traced_calls
from tests.checkpoints import expected
from tests.engines import small_llm
from tests.models import assert_logits, load, prefill

decode_steps = jax.jit(dsv2.Model.decode_steps, static_argnames=("steps", "draw"), donate_argnames="cache")
WANT = expected("v2-lite")
GREEDY, LENGTHS = WANT["greedy"], WANT["prompt_lengths"]
NEVER = np.array([-5, -5])


@pytest.fixture(scope="module")
def model():
    return load("v2-lite")


def prefilled(model):
    return prefill(model, WANT["tokens"], LENGTHS, model.new_cache(2, max(LENGTHS) + 16))[1]


def test_calls_in_a_row_draw_the_tokens_of_transformers(model):
    drawn, cache = [GREEDY[:, :1]], prefilled(model)
    for _ in range(3):
        more, cache = decode_steps(model, drawn[-1][:, -1], cache, 5, stop_tokens=NEVER)
        drawn.append(np.asarray(more))
    assert np.concatenate(drawn, 1).tolist() == GREEDY.tolist()
    assert cache.lengths.tolist() == (LENGTHS + 15).tolist()


@pytest.mark.parametrize("place", [0, 2, 5])
def test_a_stop_token_ends_its_sequence_alone_and_for_good(model, place):
    stops = np.array([GREEDY[0, place], -5])
    counts = [[*row[:11], stops[0]].index(stops[0]) for row in GREEDY]
    assert counts[0] == place and counts[1] > 10
    first, cache = decode_steps(model, GREEDY[:, 0], prefilled(model), 5, stop_tokens=stops)
    second, cache = decode_steps(model, np.asarray(first)[:, -1], cache, 5, stop_tokens=stops)
    drawn = np.concatenate([first, second], 1).tolist()
    assert drawn == [[*GREEDY[0, 1 : place + 1], *[-1] * (10 - place)], GREEDY[1, 1:11].tolist()]
    assert cache.lengths.tolist() == (LENGTHS + np.array([place, 10])).tolist()


def test_a_full_cache_an_unknown_id_and_nan_logits_end_a_sequence(model):
    cache = prefilled(model)
    cache = replace(cache, lengths=cache.lengths.at[0].set(cache.capacity - 2))
    drawn, cache = decode_steps(model, GREEDY[:, 0], cache, 5, stop_tokens=NEVER)
    assert (np.asarray(drawn[0]) >= 0).tolist() == [True, True, False, False, False]
    assert cache.lengths[0] == cache.capacity and drawn[1].tolist() == GREEDY[1, 1:6].tolist()

    drawn, _ = decode_steps(model, np.array([10**6, GREEDY[1, 0]]), prefilled(model), 5, stop_tokens=NEVER)
    assert drawn.tolist() == [[-1] * 5, GREEDY[1, 1:6].tolist()]

    broken = nnx.clone(model)
    broken.norm.weight[...] *= jnp.nan
    assert (decode_steps(broken, GREEDY[:, 0], prefilled(model), 5, stop_tokens=NEVER)[0] == -1).all()


def test_the_sample_operation_draws_what_llm_draws(model):
    def draw(logits, positions):
        return sample(logits, [1.5] * 2, [40] * 2, [0.9] * 2, [[0, 7]] * 2, positions)[0]

    prompts = [row[:length] for row, length in zip(WANT["tokens"], LENGTHS, strict=True)]
    answers = small_llm().generate(prompts, max_tokens=9, temperature=1.5, top_k=40, top_p=0.9, seed=7, stop_tokens=())
    want = np.array([done.token_ids for done in answers])
    assert decode_steps(model, want[:, 0], prefilled(model), 8, draw)[0].tolist() == want[:, 1:].tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "at least 1"),
        ({"steps": 1.5}, "whole number"),
        ({"draw": 0.7}, "must be a function"),
        ({"draw": lambda logits, _: logits.max(-1)}, "must be integers"),
        ({"draw": lambda logits, _: logits.argmax(-1)[:1]}, "each of 2 sequences"),
        ({"stop_tokens": ["."]}, "stop_tokens must be"),
        ({"tokens": [-2, 1]}, "token ids must lie"),
        ({"tokens": [1]}, "holds 2 sequences"),
    ],
)
def test_bad_arguments_are_refused(model, arguments, message):
    with pytest.raises(dsv2.Error, match=message):
        model.decode_steps(**{"tokens": [1, 2], "cache": model.new_cache(2, 9), "steps": 2} | arguments)


def test_a_module_with_state_runs_in_a_step_and_is_refused_in_a_loop():
    model = load("v2-lite")
    model.layers[1].mlp = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    cache = model.new_cache(1, 9)
    jax.eval_shape(dsv2.Model.decode, model, np.array([1]), cache)
    with pytest.raises(dsv2.Error, match="changes its own state"):
        model.decode_steps([1], cache, 2)


def test_layers_that_are_alike_are_traced_once_for_each_program(model, monkeypatch):
    calls, call = [], Attention.__call__
    monkeypatch.setattr(Attention, "__call__", lambda *given: calls.append(1) or call(*given))
    deep = nnx.clone(model)
    deep.layers.extend(nnx.clone(model.layers[-1]) for _ in range(3))
    cache = model.new_cache(1, 9)
    cache = replace(cache, pages=cache.pages + cache.pages[-1:] * 3)
    for programs in (1, 2):
        jax.eval_shape(lambda model, cache: model.decode(np.array([1]), cache), deep, cache)
        assert len(calls) == 2 * programs  # One dense layer, and one with experts.


def test_a_prefill_into_a_cache_made_in_the_same_program_attends_only_to_its_own_tokens(model):
    def into(model, cache=None):
        return model.prefill(WANT["tokens"], LENGTHS, cache or model.new_cache(2, 80))[0]

    def attentions(*arguments):
        return sum(operation.name == "mla_prefill" for operation, _, _ in traced_calls(into, *arguments))

    assert attentions(model) == len(model.layers) < attentions(model, model.new_cache(2, 80))
    assert_logits(jax.jit(into)(model), WANT["logits"][[0, 1], LENGTHS - 1])


def test_the_loop_updates_the_cache_in_place(model):
    cache = jax.eval_shape(lambda: model.new_cache(2, model.config.max_position_embeddings))
    cache = replace(cache, pages=jax.eval_shape(lambda: new_pages(model, 50_000)))
    memory = decode_steps.lower(model, GREEDY[:, 0], cache, 3).compile().memory_analysis()
    sizes = [pages.size * pages.dtype.itemsize for pages in jax.tree.leaves(cache.pages)]
    assert memory.alias_size_in_bytes >= sum(sizes) and memory.temp_size_in_bytes < min(sizes)
