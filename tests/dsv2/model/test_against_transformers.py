"""Checkpoints, logits, tokens and gradients that transformers wrote (scripts/make_checkpoints.py)."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.presets import PRESETS
from tests.checkpoints import DENSE, SPARSE, expected
from tests.models import assert_logits, greedy, load, logits_of, loss

QUICK = {"v2-lite", "v3", "glm-5.2"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in (*DENSE, *SPARSE)]
)
def test_logits_and_greedy_tokens(name):
    model, want = load(name), expected(name)
    assert_logits(logits_of(model, want["tokens"]), want["logits"])
    np.testing.assert_array_equal(greedy(model, want["tokens"], want["prompt_lengths"], 16), want["greedy"])


@pytest.mark.parametrize(
    ("name", "route", "objective"),
    [
        ("v2", None, loss),
        pytest.param("v3.2", "masked", dsv2.Model.loss, marks=pytest.mark.slow),
        pytest.param("v3.2", "mqa", loss, marks=pytest.mark.slow),
    ],
)
def test_gradients(name, route, objective):
    want = dict(expected(name, "gradients.npz"))
    value, gradients = jax.jit(jax.value_and_grad(objective))(load(name, route=route), expected(name)["tokens"])
    np.testing.assert_allclose(value, want.pop("loss"), rtol=1e-5)
    got = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(gradients))}
    assert {path for path in got if "e_score" not in path} == want.keys()
    for path, gradient in want.items():
        np.testing.assert_allclose(got[path], gradient, rtol=0, atol=1e-4 * np.abs(gradient).max(), err_msg=path)


def test_v2_lite_has_the_published_number_of_parameters():
    config = PRESETS["v2-lite"]
    traced = nnx.eval_shape(lambda: dsv2.Model(config, rngs=nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(traced)) == 15_706_484_224
