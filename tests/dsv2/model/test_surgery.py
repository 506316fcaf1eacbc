"""A replaced module is never skipped, in any path."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dsv2
from dsv2.model.experts import MLP, MoE
from tests.checkpoints import expected
from tests.models import assert_logits, decode, greedy, load, logits_of, loss, prefill


def projections(model):
    return [
        (parent, name)
        for _, parent in nnx.iter_modules(model)
        for name, child in vars(parent).items()
        if type(child).__name__ == "Linear"
    ]


def normal(key, shape, dtype):
    return jnp.asarray(np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(0, 0.15, shape).astype(dtype))


def adapt(parent, name, rngs):
    base = getattr(parent, name)
    sizes, initializers = (base.in_features, 2, base.out_features), {"a_initializer": normal, "b_initializer": normal}
    adapter = nnx.LoRA(*sizes, base_module=base, rngs=rngs, **initializers)
    setattr(parent, name, adapter)
    return adapter


@pytest.mark.parametrize("name", ["v3", pytest.param("v3.2", marks=pytest.mark.slow)])
def test_adapters_on_every_projection_equal_merged_weights(name):
    adapted, merged, rngs, want = load(name), load(name), nnx.Rngs(0), expected(name)
    for place, (parent, attribute) in zip(projections(adapted), projections(merged), strict=True):
        adapter = adapt(*place, rngs)
        weight = getattr(parent, attribute).weight  # In NumPy, since JAX would compile for each shape.
        weight.set_value(jnp.asarray(np.asarray(weight) + (np.asarray(adapter.lora_a) @ np.asarray(adapter.lora_b)).T))
    tokens = want["tokens"]
    right = logits_of(merged, tokens)
    assert np.abs(right - want["logits"]).max() > 0.1

    logits, cache = prefill(adapted, tokens, np.array([60, 5]), adapted.new_cache(2, 76))
    assert_logits(logits, right[[0, 1], [59, 4]])
    assert_logits(decode(adapted, tokens[[0, 1], [60, 5]], cache)[0], right[[0, 1], [60, 5]])


@pytest.mark.slow
def test_training_adapters_changes_what_the_engine_generates():
    model, tokens = load("v3"), expected("v3")["tokens"]
    llm = dsv2.LLM(model, max_batch=1)

    def generate():
        return list(llm.generate([tokens[1, :5].tolist()], max_tokens=16, temperature=0.0)[0].token_ids)

    before = generate()
    for layer in model.layers:
        adapt(layer.self_attn, "kv_b_proj", nnx.Rngs(1))
    optimizer = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.LoRAParam)

    @nnx.jit
    def train(model, optimizer):
        value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, tokens)
        optimizer.update(model, gradients)
        return value

    losses = [train(model, optimizer) for _ in range(8)]
    assert losses[-1] < losses[0]
    assert before != generate() == greedy(model, tokens, np.array([60, 5]), 16)[1].tolist()


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return 2 * self.inner(x)


def test_wrapped_norms_mlps_mixtures_and_embeddings_are_called():
    wrapped, scaled, tokens = load("v3"), load("v3"), expected("v3")["tokens"]
    for index, name in [(0, "input_layernorm"), (1, "post_attention_layernorm")]:
        setattr(wrapped.layers[index], name, Doubled(getattr(wrapped.layers[index], name)))
        getattr(scaled.layers[index], name).weight[...] *= 2
    wrapped.layers[0].mlp = Doubled(wrapped.layers[0].mlp)
    scaled.layers[0].mlp.down_proj.weight[...] *= 2
    wrapped.layers[1].mlp.shared_experts = Doubled(wrapped.layers[1].mlp.shared_experts)
    scaled.layers[1].mlp.shared_experts.down_proj.weight[...] *= 2
    wrapped.embed_tokens = Doubled(wrapped.embed_tokens)
    scaled.embed_tokens.weight[...] *= 2
    wrapped.layers[1].mlp = Doubled(wrapped.layers[1].mlp)
    scaled.layers[1].mlp.experts.down_proj[...] *= 2
    scaled.layers[1].mlp.shared_experts.down_proj.weight[...] *= 2
    assert_logits(logits_of(wrapped, tokens), logits_of(scaled, tokens))


def test_a_tied_head_needs_a_stock_embedding():
    model, tokens = load("glm-4.7-flash"), np.zeros((1, 2), np.int32)
    table, model.embed_tokens = model.embed_tokens, Doubled(model.embed_tokens)
    with pytest.raises(dsv2.Error, match="lm_head"):
        jax.eval_shape(logits_of, model, tokens)
    model.lm_head = table
    assert jax.eval_shape(logits_of, model, tokens).shape == (1, 2, model.config.vocab_size)


def test_an_mlp_takes_the_hidden_states_that_capture_gives():
    model = load("v3")
    hidden = jnp.zeros((2, 5, model.config.hidden_size))
    assert [jax.eval_shape(layer.mlp, hidden).shape for layer in model.layers[:2]] == [hidden.shape] * 2


@pytest.mark.parametrize("name", ["kv_b_proj", "kv_a_layernorm"])
def test_what_decoding_cannot_absorb_is_refused(name):
    model = load("v3")
    attention = model.layers[0].self_attn
    sizes = attention.kv_b_proj.in_features, attention.kv_b_proj.out_features
    replacement = nnx.Linear(*sizes, rngs=nnx.Rngs(0)) if name == "kv_b_proj" else Doubled(attention.kv_a_layernorm)
    setattr(attention, name, replacement)
    with pytest.raises(dsv2.Error, match=name):
        jax.eval_shape(decode, model, jnp.zeros(1, int), model.new_cache(1, 8))


class Patched(nnx.Module):
    """Adds to one token of a [batch, length] that it takes its rows to be."""

    def __init__(self, inner, shape, token):
        self.inner, self.shape, self.token = inner, shape, token

    def __call__(self, x):
        y = self.inner(x)
        return y.reshape(*self.shape, -1).at[self.token].add(1.0).reshape(y.shape)


def test_wrappers_find_a_token_where_the_batch_has_it_whatever_the_padding():
    model, want = load("v3"), expected("v3")
    layer = model.layers[0]
    layer.mlp = Patched(layer.mlp, (3, 9), (1, 2))
    layer.self_attn.kv_b_proj = Patched(layer.self_attn.kv_b_proj, (3, 9), (2, 3))
    tokens, right = (want[name][[0, 1, 1], :9] for name in ("tokens", "logits"))
    logits = logits_of(model, tokens, np.arange(9) < np.array([[4], [9], [9]]))
    for row, first_changed in enumerate([4, 2, 3]):
        assert_logits(logits[row, :first_changed], right[row, :first_changed])
        assert np.abs(logits[row, first_changed] - right[row, first_changed]).max() > 0.01


def test_a_wrapper_finds_its_token_in_a_padded_prefill():
    model, want = load("v3"), expected("v3")
    model.layers[1].mlp = Patched(model.layers[1].mlp, (2, 9), (1, 2))  # In the last layer, so no other token sees it.
    cache = model.new_cache(2, 9)
    hit, missed = (
        jax.jit(dsv2.Model.prefill)(model, want["tokens"][:, :9], np.array([4, length]), cache)[0] for length in (3, 8)
    )
    assert np.abs(hit[1] - want["logits"][1, 2]).max() > 0.01
    assert_logits(missed, want["logits"][[0, 1], [3, 7]])


def test_a_wrapped_mixture_is_captured():
    model, want = load("v2"), expected("v2", "tuning.npz")
    model.layers[1].mlp = Doubled(model.layers[1].mlp)
    tokens, mask, logits = want["tokens"][:1, :20], want["segment_ids"][:1, :20], want["router_logits"][0, 3:20]
    seen = jax.jit(lambda model: model.capture(tokens, ["experts", "expert_weights"], mask=mask)[1])(model)
    ids, weights = (np.asarray(seen[name][1][0]) for name in ("experts", "expert_weights"))
    scores = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert (ids[:3] == -1).all() and (ids[3:, 0] == logits.argmax(-1)).all()
    np.testing.assert_allclose(weights[3:], 4 * np.take_along_axis(scores, ids[3:], 1), rtol=1e-4)


class Calling(nnx.Module):
    def __init__(self, inner, call):
        self.inner, self.call = inner, call

    def __call__(self, x):
        return self.call(self.inner, x)


@pytest.mark.parametrize(
    "call",
    [
        lambda inner, x: x,
        lambda inner, x: inner(x) + inner(2 * x),
        lambda inner, x: x.at[:1].set(inner(x[:1])),
        lambda inner, x: jax.checkpoint(lambda x: inner(x))(x),
    ],
    ids=["never", "twice", "on some rows", "transformed"],
)
def test_a_mixture_that_its_wrapper_hides_runs_but_is_not_captured(call):
    model, tokens = load("v3"), np.ones((1, 3), np.int32)
    model.layers[1].mlp = Calling(model.layers[1].mlp, call)
    assert jax.eval_shape(lambda model: model.capture(tokens, "hidden"), model)[1]["hidden"].keys() == {0, 1}
    with pytest.raises(dsv2.Error, match="exactly once"):
        jax.eval_shape(lambda model: model.capture(tokens, "experts"), model)


def test_a_subclass_of_the_mlp_is_given_its_residual_by_name():
    class Passing(MLP):
        def __call__(self, x, norm=None, **options):
            return super().__call__(x, norm, **options)

    model = load("v2")
    model.layers[0].mlp.__class__ = Passing
    assert jax.eval_shape(logits_of, model, np.ones((1, 4), np.int32)).shape[:2] == (1, 4)


def test_a_subclass_of_the_mixture_is_given_the_released_arguments():
    class Passing(MoE):
        def __call__(self, x, norm=None, residual=None, live=None, record=None):
            return super().__call__(x, norm, residual, live, record)

    model, tokens = load("v2"), np.arange(4)[None]
    want = jax.jit(lambda model: model.capture(tokens, "experts"))(model)
    model.layers[1].mlp.__class__ = Passing
    jax.tree.map(np.testing.assert_array_equal, jax.jit(lambda model: model.capture(tokens, "experts"))(model), want)


@pytest.mark.parametrize("width", [1, 3])
def test_a_head_of_another_width_decodes_as_it_prefills(width):
    model = nnx.clone(load("v2-lite"))
    model.lm_head = nnx.Linear(model.config.hidden_size, width, rngs=nnx.Rngs(0))
    tokens, cache = np.array([3, 4]), model.new_cache(2, 64)
    decoded = jax.eval_shape(model.decode, tokens, cache)[0]
    assert (
        decoded.shape == jax.eval_shape(model.prefill, tokens[:, None], np.ones(2, int), cache)[0].shape == (2, width)
    )
