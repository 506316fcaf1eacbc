"""Edits land on their tokens in every way of running a model. scripts/make_tuning_answers.py hooked transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2 import Edit
from tests.checkpoints import expected
from tests.engines import GREEDY
from tests.models import assert_logits, decode, load, logits_of, prefill

slow = pytest.mark.slow
STEERED, REROUTED = [3, 17], [5, 18]


@pytest.fixture(scope="module")
def model():
    return load("v2")


@pytest.fixture(scope="module")
def want():
    return expected("v2", "tuning.npz")


def edits(want, shape, row, first=0):
    """Those that transformers was given, for a sequence that starts in that row and column."""
    steered, rerouted = np.zeros((2, *shape), bool)
    steered[row, np.add(STEERED, first)] = rerouted[row, np.add(REROUTED, first)] = True
    return Edit("hidden", 0, add=want["vector"], where=steered), Edit("experts", 1, to=want["experts"], where=rerouted)


@pytest.mark.parametrize(("name", "mesh"), [("v2", None), pytest.param("v3.2", "data=2", marks=slow)])
def test_edits_land_on_their_tokens_in_a_padded_batch(name, mesh):
    model, want, plain = load(name, mesh=mesh), expected(name, "tuning.npz"), expected(name)
    tokens = np.stack([plain["tokens"][0, :24], np.pad(want["tokens"][1, :20], (4, 0))])
    mask = np.stack([np.arange(24) < 19, np.arange(24) >= 4])
    edited = model.with_edits(*edits(want, (2, 24), row=1, first=4))
    logits, seen = jax.jit(lambda model: model.capture(tokens, "experts", mask=mask))(edited)
    assert_logits(logits[1, 4:], want["edited"])
    assert_logits(logits[0, :19], plain["logits"][0, :19])
    np.testing.assert_array_equal(seen["experts"][1][1, 4 + REROUTED[0]], want["experts"])
    assert model.layers[0].edits is None and edited.norm.weight is model.norm.weight


def test_edits_land_on_their_positions_in_prefill_and_decode(model, want):
    plain = expected("v2")
    tokens = np.stack([plain["tokens"][0, :20], want["tokens"][1, :20]])
    right = np.stack([plain["logits"][0, :20], want["edited"]])
    edited = model.with_edits(*edits(want, (2, 19), row=1))  # Position 19 lies beyond them.
    _, cache = prefill(edited, tokens[:, :13], np.array([13, 4]), model.new_cache(2, 20))
    rest = np.stack([np.roll(tokens[0], -13)[:13], tokens[1, 4:17]])
    logits, cache = prefill(edited, rest, np.array([4, 13]), cache)
    assert_logits(logits, right[:, 16])
    for position in range(17, 20):
        logits, cache = decode(edited, tokens[:, position], cache)
        assert_logits(logits, right[:, position])


@slow
def test_the_engine_edits_every_request_and_forgets_prefixes_when_an_edit_changes(model, want):
    steer, reroute = edits(want, (1, 19), row=0)
    llm = dsv2.LLM(model.with_edits(steer, reroute), max_batch=1, step_tokens=16, cache_tokens=128)

    def answer(prompt):
        return llm.generate([prompt.tolist()], max_tokens=1, **GREEDY)[0].logprobs[0]

    def likeliest(logits):
        return pytest.approx(float(logits.max() - np.logaddexp.reduce(logits)), abs=1e-4)

    for length in (18, 19, 20):
        assert answer(want["tokens"][1, :length]) == likeliest(want["edited"][length - 1])

    prompt, plain = expected("v2")["tokens"][0], likeliest(expected("v2")["logits"][0, -1])
    assert answer(prompt) != plain and answer(prompt) != plain
    assert llm.stats().cached_tokens >= 64
    compiling = llm.compile_seconds
    steer.add[...] *= 0
    reroute.where[...] &= False
    assert answer(prompt) == plain
    assert llm.compile_seconds == pytest.approx(compiling, abs=0.05)


def test_the_engine_refuses_an_edit_of_one_sequence_in_a_batch(model, want):
    with pytest.raises(dsv2.Error, match="batch of 2, but LLM"):
        dsv2.LLM(model.with_edits(*edits(want, (2, 20), row=1)), max_batch=2).generate([[1, 2]], max_tokens=1)


class Scaled(nnx.Module):
    def __init__(self, factor, inner=None):
        self.factor, self.inner = jnp.float32(factor), inner

    def __call__(self, x):
        return self.factor * (x if self.inner is None else self.inner(x))


def test_patching_in_captured_values_gives_their_runs_logits(model):
    tokens, right = (expected("v2")[name][:, :8] for name in ("tokens", "logits"))

    @jax.jit
    def patched(model, where):
        _, seen = model.capture(tokens, "hidden")
        return model.with_edits(Edit("hidden", 0, to=seen["hidden"][0], where=where))(tokens[::-1])

    logits = patched(model, np.array([[True], [False]]))
    assert_logits(logits, right[[0, 0]])


@slow
def test_a_module_as_the_edit_of_a_wrapped_mixtures_weights(model):
    tokens, scaled = expected("v2")["tokens"][:, :8], load("v2")
    scaled.layers[1].mlp.experts.down_proj[...] *= 2
    wrapped = model.with_edits(Edit("expert_weights", 1, apply=Scaled(4)), Edit("expert_weights", 1, apply=Scaled(0.5)))
    wrapped.layers[1].mlp = Scaled(1, wrapped.layers[1].mlp)
    assert_logits(logits_of(wrapped, tokens), logits_of(scaled, tokens))


def test_only_a_param_in_an_edit_is_trained(model):
    edited = model.with_edits(Edit("hidden", 0, add=np.ones(40)), Edit("hidden", 1, add=nnx.Param(jnp.zeros(40))))
    trained = [path for path, _ in nnx.to_flat_state(nnx.state(edited, nnx.Param)) if "edits" in path]
    assert trained == [("layers", 1, "edits", "items", 0, "add")]


def test_no_expert_and_an_unknown_expert_under_jit(model):
    tokens, shared_only = expected("v2")["tokens"][:, :8], load("v2")
    shared_only.layers[1].mlp.experts.down_proj[...] *= 0
    run = jax.jit(lambda model, ids: model.with_edits(Edit("experts", 1, to=ids))(tokens))
    assert_logits(run(model, np.full(3, -1)), logits_of(shared_only, tokens))
    assert np.isnan(run(model, np.array([0, 1, 8]))).all()


def test_edits_add_up_and_stay_in_their_place_in_a_repeated_layer():
    model, first, second = load("v2"), Edit("hidden", 1, to=0), Edit("hidden", 1, add=1)
    model.layers[0] = model.layers[1]
    edited = model.with_edits(first).with_edits(second)
    assert edited.layers[0].edits is None and list(edited.layers[1].edits.items) == [first, second]


def test_an_edit_keeps_its_own_copy_of_an_array():
    vector = np.zeros(4096, np.float32)
    edit = Edit("hidden", 0, add=vector)
    vector += 1
    assert not edit.add[...].any()


def test_an_edited_model_is_not_saved_as_if_plain(model, tmp_path):
    with pytest.raises(dsv2.Error, match=r"layers\.0\.edits"):
        dsv2.save(model.with_edits(Edit("hidden", 0, to=0.0)), tmp_path / "saved")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Edit("attention", 0, to=0), "cannot edit 'attention'"),
        (lambda: Edit("hidden", 0), "exactly one"),
        (lambda: Edit("hidden", 0, add=1, to=1), "exactly one"),
        (lambda: Edit("hidden", [0, 1], add=1), "whole number"),
        (lambda: Edit("hidden", -1, add=1), "no layer -1"),
        (lambda: Edit("hidden", 0, add="up"), "add must be an array"),
        (lambda: Edit("hidden", 0, add=np.ones((2, 40))), r"\[batch, length, 40\], not float32\[2, 40\]"),
        (lambda: Edit("hidden", 0, add=np.ones((3, 1, 40))), "batch of 3, but there are 2"),
        (lambda: Edit("hidden", 0, add=1, where=np.ones((2, 4), bool)), "length of 4, but the tokens have 5"),
        (lambda: Edit("hidden", 0, add=1, where=[[0, 1]]), "where must be booleans"),
        (lambda: Edit("hidden", 0, apply=lambda x: x), "must be an nnx.Module"),
        (lambda: Edit("hidden", 0, apply=nnx.Linear(40, 1, rngs=nnx.Rngs(0))), r"must give float32\[10, 40\]"),
        (lambda: Edit("experts", 0, to=[0, 1, 2]), "has no router"),
        (lambda: Edit("experts", 1, add=1), "not add="),
        (lambda: Edit("experts", 1, to=[0.0, 1.0, 2.0]), "takes integers"),
        (lambda: Edit("experts", 1, to=[0, 1, 8]), "between -1 and 7"),
        (lambda: [Edit("hidden", 0, add=1)], "not list"),
    ],
)
def test_refusals(model, make, message):
    with pytest.raises(dsv2.Error, match=message):
        jax.eval_shape(logits_of, model.with_edits(make()), np.ones((2, 5), np.int32))


def test_an_edit_of_a_router_that_has_been_replaced_is_refused(model):
    edited = model.with_edits(Edit("experts", 1, to=[0, 1, 2]))
    edited.layers[1].mlp = edited.layers[0].mlp
    with pytest.raises(dsv2.Error, match="exactly once"):
        jax.eval_shape(logits_of, edited, np.ones((2, 5), np.int32))
