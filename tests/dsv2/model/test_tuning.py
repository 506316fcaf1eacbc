"""Packed documents, embeddings, the loss and its gradients, against scripts/make_tuning_answers.py's values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2.model import abstract_model, losses
from dsv2.model.batch import Batch
from dsv2.presets import PRESETS
from dsv2_platforms.dispatch import traced_calls
from tests.checkpoints import CHECKPOINTS, expected
from tests.models import assert_close, assert_gradients, assert_logits, load, logits_of

slow = pytest.mark.slow
BALANCE = 0.5


def packed_loss(model, want, **options):
    given = {"segment_ids": want["segment_ids"], "weights": want["weights"], "balance": BALANCE}
    return model.loss(want["tokens"], **given, **options)


def inputs_of(want):
    return {name: want[name] for name in ("tokens", "segment_ids", "weights")}


@pytest.mark.parametrize(
    ("name", "options", "remat"),
    [
        ("v2", {}, True),
        pytest.param("v3.2", {"route": "masked", "mesh": "data=2,tensor=2,expert=2"}, False, marks=slow),
    ],
)
def test_the_loss_of_packed_documents_and_its_gradients(name, options, remat, monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_A_TIME", 100 * 64)  # The last block is partial.
    want = expected(name, "tuning.npz")
    step = jax.jit(jax.value_and_grad(partial(packed_loss, remat=remat)))
    value, gradients = step(load(name, **options), inputs_of(want))
    np.testing.assert_allclose(value, want["cross_entropy"] + BALANCE * want["balance"], rtol=1e-5)
    assert_gradients(gradients, want, "gradient.")


def test_logprobs_and_captured_values_from_embeddings():
    model, want = load("v2"), expected("v2", "tuning.npz")
    tokens, ids = want["tokens"], want["segment_ids"]
    embeddings = np.where(ids[..., None] > 0, np.asarray(model.embed_tokens.weight)[tokens], np.nan)
    model.embed_tokens.weight[...] *= 0

    @jax.jit
    def run(model, **given):
        return model.logprobs(tokens, **given), model.capture(None, ["router_logits", "attention"], **given)[1]

    logprobs, seen = run(model, segment_ids=ids, embeddings=embeddings)
    assert_close(logprobs, want["logprobs"])
    assert_close(seen["router_logits"][1], want["router_logits"])
    visible = np.tril(ids[1][:, None] == ids[1])  # This row has no padding, so its positions are its columns.
    np.testing.assert_array_equal(seen["attention"][0][1, :, 0] > 0, visible)


@st.composite
def packings(draw, length=70):
    """Two rows of ids in any order, with padding anywhere, even inside a document."""
    rows = []
    for _ in range(2):
        cuts = sorted(draw(st.sets(st.integers(1, length - 1), max_size=4)))
        ids = np.array(draw(st.permutations(range(1, 6))))[np.searchsorted(cuts, np.arange(length), side="right")]
        for start, count in draw(st.lists(st.tuples(st.integers(0, length), st.integers(1, length)), max_size=2)):
            ids[start : start + count] = 0
        rows.append(ids)
    return np.int32(rows)


@pytest.mark.parametrize("name", ["v3", pytest.param("glm-5.2", marks=slow)])
def test_every_document_is_as_if_alone(name):
    model, want = load(name), expected(name)

    @settings(max_examples=15)
    @given(packings())
    def check(ids):
        tokens, right = np.full(ids.shape, -100, np.int32), np.zeros_like(want["logits"])
        for row, document in np.ndindex(2, 5):  # Each is a prefix of one of the rows that transformers ran.
            [columns] = np.nonzero(ids[row] == document + 1)
            tokens[row, columns] = want["tokens"][document % 2, : len(columns)]
            right[row, columns] = want["logits"][document % 2, : len(columns)]
        assert_logits(logits_of(model, tokens, segment_ids=ids), right)

    check()


@given(st.lists(st.integers(-1, 3), min_size=6, max_size=6))
def test_segment_ids_are_accepted_exactly_when_documents_are_runs(ids):
    real = [id for id in ids if id]
    runs = [id for index, id in enumerate(real) if not index or id != real[index - 1]]
    fine = min(ids) >= 0 and len(runs) == len(set(runs))
    make = partial(Batch.of, PRESETS["v2-lite"], np.ones((1, 6), np.int32), None, embeddings=None)
    assert is_valid_under_jit(np.array([ids])) == fine
    if fine:
        assert starts_under_jit(make(np.array([ids]))).sum() == len(runs)
    else:
        with pytest.raises(dsv2.Error, match="in row 0"):
            make(np.array([ids]))


is_valid_under_jit = jax.jit(lambda ids: Batch.of(PRESETS["v2-lite"], ids * 0, None, ids, None).valid(9)[0])
starts_under_jit = jax.jit(lambda batch: batch.starts)


def test_a_compiled_loss_is_nan_for_bad_input_and_0_if_nothing_counts():
    model, good = load("v2"), inputs_of(expected("v2", "tuning.npz"))
    loss = jax.jit(lambda model, given: model.loss(**given))
    assert loss(model, good | {"weights": good["weights"] * 0}) == 0
    assert loss(model, good | {"segment_ids": good["segment_ids"] * 0}) == 0
    for name, value in [("tokens", 100), ("segment_ids", 2), ("weights", -100)]:
        bad = good[name].copy()
        bad[1, 9] = value
        assert np.isnan(loss(model, good | {name: bad})), name


def test_the_loss_never_holds_all_the_logits():
    model = abstract_model(PRESETS["v2-lite"].with_layers(1), jnp.bfloat16)
    tokens = jax.ShapeDtypeStruct((1, 4096), jnp.int32)
    program = str(jax.make_jaxpr(jax.grad(dsv2.Model.loss))(model, tokens))
    assert "f32[512,102400]" in program and "4096,102400]" not in program and "8,512,102400]" not in program


def test_remat_keeps_one_hidden_state_a_layer():
    def kept(layers, remat):
        model = abstract_model(PRESETS["v2-lite"].with_layers(layers), jnp.bfloat16)
        forward = lambda model: jax.vjp(lambda model: model.loss(np.ones((1, 1000), np.int32), remat=remat), model)[1]  # noqa: E731
        saved = jax.tree.leaves(jax.eval_shape(forward, model))
        return sum(array.size for array in saved if 1000 in array.shape) / (1000 * 2048)

    assert kept(3, True) - kept(2, True) == 1
    assert kept(3, False) - kept(2, False) > 5


def test_remat_refuses_a_module_whose_state_it_would_lose():
    model = load("v2")
    model.layers[0].mlp = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(dsv2.Error, match="dropout"):
        jax.eval_shape(lambda model: model([[1, 2]], remat=True), model)


def test_each_part_of_the_data_axis_computes_only_its_own_sequences():
    model, want = load("v3", mesh="data=2"), expected("v3")
    assert model.mesh.axis_names == ("data", "tensor", "expert")
    assert {types[0].shape[0] for _, _, types in traced_calls(logits_of, model, want["tokens"])} == {70}
    program = logits_of.lower(model, want["tokens"]).compile()
    assert "all-gather" not in program.as_text()
    logits = program(model, want["tokens"])
    assert_logits(logits, want["logits"])
    assert len(logits.addressable_shards[0].data) == 1
    with pytest.raises(dsv2.Error, match="data=2 does not divide a batch of 1"):
        model([[1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), "tokens must be"),
        (lambda m: m([[1]], embeddings=np.ones((1, 1, 40))), "not both"),
        (lambda m: m(embeddings=np.ones((1, 1, 39))), r"\[batch, length, 40\]"),
        (lambda m: m(embeddings=np.ones((1, 1, 40), int)), "must be floats"),
        (lambda m: m([[1, 2]], segment_ids=[[1]]), r"segment_ids has shape \[1, 1\], but tokens has \[1, 2\]"),
        (lambda m: m([[1, 2]], segment_ids=[[True, True]]), "segment_ids must be integers"),
        (lambda m: m([[1, 2]], [[1, 2]]), "segment_ids="),
        (lambda m: m([[1, 700]], segment_ids=[[1, 2]]), "one is 700"),
        (lambda m: m.loss(None, embeddings=np.ones((1, 2, 40))), "tokens must be"),
        (lambda m: m.loss([[1, 2]], embeddings=np.ones((1, 3, 40))), "embeddings has shape"),
        (lambda m: m.loss([[1, 2]], weights=[1, 1]), "weights has shape"),
        (lambda m: m.loss([[1, 2]], weights=[[-100, 2]]), "not negative"),
        (lambda m: m.loss([[1, 2]], balance=-1), "balance must be"),
        (lambda m: load("youtu").loss([[1, 2]], balance=0.1), "no routed experts"),
        (lambda m: logits_of(m, np.ones((1, 2), int), remat=True), "static argument"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(dsv2.Error, match=message):
        call(abstract_model(dsv2.Config.from_file(CHECKPOINTS / "v2" / "config.json"), "float32"))
