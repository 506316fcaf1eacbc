import jax
import numpy as np
import pytest

import dsv2
from tests.checkpoints import expected
from tests.models import assert_logits, load, logits_of

NAMES = ("hidden", "attention", "top_k", "experts", "expert_weights")


@pytest.fixture(scope="module")
def captured():
    model, tokens = load("v3.2"), expected("v3.2")["tokens"]
    mask = np.arange(70) < np.array([[70], [30]])
    logits, seen = jax.jit(lambda model: model.capture(tokens, NAMES, mask=mask))(model)
    return model, tokens, logits, jax.tree.map(np.asarray, seen)


def f64(module):
    return np.asarray(module.weight[...], np.float64)


def normed(x, norm):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * f64(norm)


def test_the_last_hidden_state_gives_the_logits(captured):
    model, _, logits, seen = captured
    want = expected("v3.2")["logits"][0]
    assert_logits(logits[0], want)
    assert_logits(normed(seen["hidden"][len(model.layers) - 1][0], model.norm) @ f64(model.lm_head).T, want)


def test_attention_weights_are_the_formula_in_float64(captured):
    model, tokens, _, seen = captured
    config, layer = model.config, model.layers[0]
    attention, nope, latent = layer.self_attn, config.qk_nope_head_dim, config.kv_lora_rank
    x = normed(f64(model.embed_tokens)[tokens[0]], layer.input_layernorm)
    q = normed(x @ f64(attention.q_a_proj).T, attention.q_a_layernorm) @ f64(attention.q_b_proj).T
    q, kv = q.reshape(70, 8, -1), x @ f64(attention.kv_a_proj_with_mqa).T
    k = (normed(kv[:, :latent], attention.kv_a_layernorm) @ f64(attention.kv_b_proj).T).reshape(70, 8, -1)[..., :nope]
    turn = config.rope.amplitude * np.exp(1j * np.outer(range(70), config.rope.frequencies(config.qk_rope_head_dim)))
    q_rope, k_rope = q[..., nope:].copy().view(complex) * turn[:, None], kv[:, latent:].copy().view(complex) * turn
    scores = np.einsum("qhd,khd->qhk", q[..., :nope], k) + np.einsum("qhd,kd->qhk", q_rope, k_rope.conj()).real
    chosen = (seen["top_k"][0][0][:, :, None] == np.arange(70)).any(1)
    assert chosen.sum(-1).tolist() == [min(i + 1, 12) for i in range(70)]
    weights = np.exp(config.softmax_scale * scores) * chosen[:, None]
    np.testing.assert_allclose(seen["attention"][0][0], weights / weights.sum(-1, keepdims=True), atol=1e-5)


def test_router_choices_and_padding(captured):
    model, _, _, seen = captured
    assert list(seen["experts"]) == [i for i, routed in enumerate(model.config.moe_layers) if routed]
    ids, weights = seen["experts"][1], seen["expert_weights"][1]
    assert (np.diff(np.sort(ids[0])) > 0).all() and (ids[0] >= 0).all()
    np.testing.assert_allclose(weights[0].sum(-1), model.config.router.scale, rtol=1e-5)
    assert (ids[1, 30:] == -1).all() and (seen["top_k"][0][1, 30:] == -1).all()
    np.testing.assert_allclose(seen["attention"][1][1].sum(-1).mean(-1), np.arange(70) < 30, atol=1e-5)


def test_only_what_is_asked_for_is_computed(captured):
    (model, tokens, _, _), layers = captured, jax.numpy.array([1])
    _, seen = jax.eval_shape(lambda model: model.capture(tokens, "attention", layers=layers), model)
    assert jax.tree.map(lambda x: x.shape, seen) == {"attention": {1: (2, 70, 8, 70)}}
    assert "f32[2,70,8,70]" in str(jax.make_jaxpr(lambda model: model.capture(tokens, "attention"))(model))
    assert "f32[2,70,8,70]" not in str(jax.make_jaxpr(logits_of)(model, tokens))


@pytest.mark.parametrize(
    ("names", "layers", "message"),
    [("logits", None, "'logits'"), ("hidden", [9], "no layer 9"), ("hidden", 1, "list of layer")],
)
def test_refusals(captured, names, layers, message):
    with pytest.raises(dsv2.Error, match=message):
        captured[0].capture([[1]], names, layers=layers)
