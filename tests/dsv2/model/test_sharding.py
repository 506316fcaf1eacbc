"""Meshes of CPU devices."""

import contextlib
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import abstract_model, planning
from dsv2.model.layers import Init, Linear, RMSNorm, project
from dsv2.model.sharding import COLUMN_PARALLEL, REPLICATED, ROW_PARALLEL, parse_mesh
from dsv2.presets import PRESETS
from tests.checkpoints import expected
from tests.models import assert_logits, decode, greedy, load, logits_of, loss, prefill

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "mesh", "route"),
    [
        ("v3", "tensor=4,expert=2", None),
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


@slow
def test_random_weights_are_made_in_place_on_a_users_mesh():
    config = load("v3").config
    mesh = jax.make_mesh((2, 4), ("expert", "tensor"))
    sharded, whole = (dsv2.Model(config, rngs=nnx.Rngs(0), mesh=where) for where in (mesh, None))
    stack = sharded.layers[1].mlp.experts.up_proj[...]
    assert stack.addressable_shards[0].data.shape == (4, 3, 40)
    np.testing.assert_array_equal(stack, whole.layers[1].mlp.experts.up_proj[...])


def test_an_embedding_on_a_mesh_gives_its_rows_and_nan_outside_the_vocabulary():
    embed = load("v3", mesh="tensor=4,expert=2").embed_tokens
    table = np.asarray(embed.weight[...])
    ids = np.array([[-(2**31), -1, 0, 24], [25, len(table) - 1, len(table), 2**31 - 1]], np.int32)
    want = np.where(((ids >= 0) & (ids < len(table)))[..., None], table[ids % len(table)], np.nan)
    np.testing.assert_array_equal(jax.jit(type(embed).__call__)(embed, ids), want)
    np.testing.assert_array_equal(embed(np.int32(30)), table[30])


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
    with pytest.raises(dsv2.Error, match="'stage'"):
        abstract_model(PRESETS["v2-lite"], "bfloat16", jax.make_mesh((2,), ("stage",)))


def test_another_mesh_as_the_context_is_refused():
    mesh = jax.make_mesh((2,), ("tensor",))
    model = load("v3", mesh=mesh)
    with jax.set_mesh(mesh), pytest.raises(dsv2.Error, match=r"set_mesh\(model\.mesh\)"):
        model([[1]])
    with jax.set_mesh(model.mesh):
        assert jax.eval_shape(logits_of, model, np.ones((1, 2), np.int32)).shape == (1, 2, 100)


@pytest.mark.parametrize("name", ["v2-lite", pytest.param("v3.2", marks=slow)])
def test_the_model_inside_a_plain_shard_map(name):
    model, want = load(name), expected(name)
    mesh = jax.make_mesh((2,), ("data",))
    tokens = jax.device_put(want["tokens"], jax.NamedSharding(mesh, jax.P("data")))
    each = jax.shard_map(dsv2.Model.__call__, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    assert_logits(jax.jit(each)(everywhere(model, mesh), tokens), want["logits"])


def everywhere(model, mesh):
    return jax.device_put(model, jax.NamedSharding(mesh, jax.P()))


@pytest.mark.parametrize(
    ("name", "spec", "context"),
    [
        ("v2-lite", jax.P("data"), False),
        pytest.param("v2-lite", jax.P(None, "data"), True, marks=slow),
        pytest.param("v3.2", jax.P("data"), True, marks=slow),
    ],
)
def test_tokens_that_are_split_over_a_default_mesh(name, spec, context):
    want, mesh = expected(name), jax.make_mesh((2,), ("data",))
    model, tokens = everywhere(load(name), mesh), jax.device_put(want["tokens"], jax.NamedSharding(mesh, spec))
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        logits = logits_of(model, tokens)
    assert_logits(logits, want["logits"])
    assert len(logits.addressable_shards[0].data) == (1 if spec[0] else 2)  # Each device ran only its own sequences.


@slow
def test_gradients_and_decoding_with_tokens_on_a_default_mesh():
    want, slopes, mesh = expected("v2"), expected("v2", "gradients.npz"), jax.make_mesh((2,), ("data",))
    model, split = everywhere(load("v2"), mesh), jax.NamedSharding(mesh, jax.P("data"))
    tokens, lengths = jax.device_put((want["tokens"], want["prompt_lengths"]), split)

    def cross_entropy(model, tokens):
        return -(jax.nn.log_softmax(model(tokens)[:, :-1]) * jax.nn.one_hot(tokens[:, 1:], 100)).sum(-1).mean()

    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.grad(cross_entropy))(model, tokens)
    for path, leaf in nnx.to_flat_state(nnx.state(gradients)):
        right = slopes[".".join(map(str, path))]
        np.testing.assert_allclose(leaf[...], right, rtol=0, atol=1e-4 * np.abs(right).max(), err_msg=str(path))

    logits, cache = prefill(model, tokens, lengths, model.new_cache(2, 80))
    logits, _ = decode(model, jax.device_put(np.argmax(np.asarray(logits), -1), split), cache)
    np.testing.assert_array_equal(np.argmax(np.asarray(logits), -1), want["greedy"][:, 1])


@slow
def test_tokens_on_the_default_mesh_that_the_model_was_given():
    want, mesh = expected("v3"), jax.make_mesh((2,), ("tensor",))
    tokens = jax.device_put(want["tokens"], jax.NamedSharding(mesh, jax.P("tensor")))
    assert_logits(logits_of(load("v3", mesh=mesh), tokens), want["logits"])


LAYOUTS = {"replicated": REPLICATED, "column-parallel": COLUMN_PARALLEL, "row-parallel": ROW_PARALLEL}


@pytest.mark.parametrize(
    "layouts",
    [*([name] for name in LAYOUTS), ["row-parallel"] * 2, ["column-parallel"] * 2, list(LAYOUTS)[:2]],
    ids=str,
)
def test_every_layout_of_a_projection_keeps_its_norm_gate_and_residual(layouts):
    init = Init(np.dtype("float32"), nnx.Rngs(0), parse_mesh("tensor=2"))
    linears, norm = [Linear(8, 6, init, LAYOUTS[name]) for name in layouts], RMSNorm(8, 0.5, init)
    x, residual = (np.random.default_rng(0).standard_normal((3, width), np.float32) for width in (8, 6))
    [got] = jax.jit(partial(project, gated=len(linears) == 2))(x, *linears, norm=norm, residual=residual)
    first, *second = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) @ np.asarray(f.weight).T for f in linears)
    want = first / (1 + np.exp(-first)) * second[0] if second else first
    np.testing.assert_allclose(got, want + residual, atol=1e-5)
