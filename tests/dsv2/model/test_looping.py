"""`Model.decode_steps`, and what a user's compiled steps hold."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import decoder, new_pages
from dsv2.model.experts import MLP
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


@pytest.mark.parametrize(("banned", "want"), [(slice(1), GREEDY[:, 1:4].tolist()), (slice(None), [[-1] * 3] * 2)])
def test_minus_infinity_bans_a_token_and_ends_a_sequence_only_if_none_is_left(model, banned, want):
    class Banning(nnx.Module):
        def __init__(self, head):
            self.head = head

        def __call__(self, x):
            return self.head(x).at[:, banned].set(-jnp.inf)

    wrapped = nnx.clone(model)
    wrapped.lm_head = Banning(wrapped.lm_head)
    assert decode_steps(wrapped, GREEDY[:, 0], prefilled(model), 3, stop_tokens=np.array([], int))[0].tolist() == want


def test_a_draw_outside_the_vocabulary_ends_its_sequence(model):
    def draw(logits, _):
        return jnp.array([-7, logits.shape[1]])

    drawn, cache = decode_steps(model, GREEDY[:, 0], prefilled(model), 3, draw)
    assert (drawn == -1).all() and cache.lengths.tolist() == (LENGTHS + 1).tolist()


def test_a_draw_with_state_is_refused(model):
    rngs = nnx.Rngs(0)
    with pytest.raises(dsv2.Error, match="fold_in"):
        model.decode_steps([1], model.new_cache(1, 9), 2, lambda logits, _: jax.random.categorical(rngs(), logits))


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
    calls, tap = [], decoder.Tap
    monkeypatch.setattr(decoder, "Tap", lambda *given: calls.append(1) or tap(*given))  # Each layer's call makes one.
    deep = nnx.clone(model)
    deep.layers.extend(nnx.clone(model.layers[-1]) for _ in range(3))
    cache = model.new_cache(1, 9)
    cache = replace(cache, pages=cache.pages + cache.pages[-1:] * 3)
    for programs in (1, 2):
        jax.eval_shape(lambda model, cache: model.decode(np.array([1]), cache), deep, cache)
        assert len(calls) == 2 * programs  # One dense layer, and one with experts.


def one_step(model):
    return model.decode(np.array([1]), model.new_cache(1, 9))[0]


def test_flax_captures_from_every_layer_of_a_compiled_step():
    capture = nnx.capture(one_step, nnx.Intermediate, method_outputs=nnx.Intermediate)
    model = load("v2-lite")
    paths = nnx.to_flat_state(jax.eval_shape(capture, model)[1]).paths
    assert {path[1] for path in paths if path[0] == "layers"} == set(range(len(model.layers)))


def test_a_patched_class_sees_the_models_own_modules(model, monkeypatch):
    seen, call = [], MLP.__call__
    monkeypatch.setattr(MLP, "__call__", lambda self, *given, **named: seen.append(self) or call(self, *given, **named))
    jax.eval_shape(lambda: one_step(model))
    assert seen[0] is model.layers[0].mlp


def test_a_layer_may_hold_data_that_is_no_array():
    model = load("v2-lite")
    model.layers[0].notes = nnx.data("text")
    assert jax.eval_shape(lambda: one_step(model)).shape == (1, model.config.vocab_size)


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
