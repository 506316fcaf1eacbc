"""Meshes of CPU devices."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import abstract_model, planning
from dsv2.presets import PRESETS
from tests.checkpoints import expected
from tests.models import assert_logits, greedy, load, logits_of, loss

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "mesh", "route"),
    [
        ("v3", "tensor=4,expert=2", None),
        pytest.param("v2-lite", "tensor=2,expert=4", None, marks=slow),
        pytest.param("glm-4.7-flash", "tensor=4", None, marks=slow),
        pytest.param("v2", "expert=8", None, marks=slow),
        pytest.param("v3.2", "tensor=4,expert=2", "masked", marks=slow),
        pytest.param("glm-5.2", "expert=4,tensor=2", "mqa", marks=slow),
    ],
)
def test_a_mesh_gives_one_devices_logits_and_tokens(name, mesh, route):
    model, want = load(name, mesh=mesh, route=route), expected(name)
    assert_logits(logits_of(model, want["tokens"]), want["logits"])
    np.testing.assert_array_equal(greedy(model, want["tokens"], want["prompt_lengths"], 16), want["greedy"])


@slow
def test_gradients_on_a_mesh():
    want = expected("v2", "gradients.npz")
    gradients = jax.jit(jax.grad(loss))(load("v2", mesh="tensor=2,expert=2"), expected("v2")["tokens"])
    for path, leaf in nnx.to_flat_state(nnx.state(gradients)):
        right = want[".".join(map(str, path))]
        np.testing.assert_allclose(leaf[...], right, rtol=0, atol=1e-4 * np.abs(right).max(), err_msg=str(path))


def test_random_weights_are_made_in_place_on_a_users_mesh():
    config = load("v3").config
    mesh = jax.make_mesh((2, 4), ("expert", "tensor"))
    sharded, whole = (dsv2.Model(config, rngs=nnx.Rngs(0), mesh=where) for where in (mesh, None))
    stack = sharded.layers[1].mlp.experts.up_proj[...]
    assert stack.addressable_shards[0].data.shape == (4, 3, 40)
    np.testing.assert_array_equal(stack, whole.layers[1].mlp.experts.up_proj[...])


def test_routing_sees_the_heads_on_one_device(monkeypatch):
    asked, choose = [], planning.choose_route
    monkeypatch.setattr(planning, "choose_route", lambda **question: asked.append(question) or choose(**question))
    model = abstract_model(load("v3.2").config, "float32", "tensor=4,expert=2")
    planning.plan_prefill(model, batch=2, query_bucket=64, context_chunk=0, query_len=50, sequence_len=50)
    assert asked[0]["heads"] == 2


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("tensor=3", r"tensor=3 does not divide num_attention_heads \(16\); tensor can be 1, 2, 4, 8, 16"),
        ("expert=6", r"expert=6 does not divide n_routed_experts \(64\); expert can be 1, 2, 4, 8, 16, 32, 64"),
        ("tensor=16", "needs 16 devices, but JAX sees 8"),
        ("4x2", "write it like"),
        ("tensor=0", "write it like"),
        ("tensor=2,tensor=2", "write it like"),
        (4, "mesh must be"),
    ],
)
def test_refusals(mesh, message):
    with pytest.raises(dsv2.Error, match=message):
        abstract_model(PRESETS["v2-lite"], "bfloat16", mesh)


def test_an_unknown_axis_is_refused():
    with pytest.raises(dsv2.Error, match="'data'"):
        abstract_model(PRESETS["v2-lite"], "bfloat16", jax.make_mesh((2,), ("data",)))


def test_another_mesh_as_the_context_is_refused():
    mesh = jax.make_mesh((2,), ("tensor",))
    model = load("v3", mesh=mesh)
    with jax.set_mesh(mesh), pytest.raises(dsv2.Error, match=r"set_mesh\(model\.mesh\)"):
        model([[1]])
    with jax.set_mesh(model.mesh):
        assert jax.eval_shape(logits_of, model, np.ones((1, 2), np.int32)).shape == (1, 2, 100)
