"""Forward mode, second derivatives, and gradients through the cache."""

import jax
import numpy as np
import optax
import pytest

from tests.checkpoints import expected
from tests.models import assert_close, assert_gradients, load

slow = pytest.mark.slow


def problem(name):
    model, want = load(name), expected(name, "tuning.npz")
    embeddings = np.asarray(model.embed_tokens.weight)[want["tokens"]]
    given = {"segment_ids": want["segment_ids"], "weights": want["weights"], "balance": 0.5}
    return lambda x: model.loss(want["tokens"], embeddings=x, **given), embeddings, embeddings[..., ::-1], want


def test_forward_mode_gives_transformers_slope():
    loss, x, direction, want = problem("v2")
    _, slope = jax.jit(lambda x: jax.jvp(loss, (x,), (direction,)))(x)
    np.testing.assert_allclose(slope, np.vdot(want["gradient.embeddings"], direction), rtol=1e-4)


@slow
def test_a_hessian_product_is_transformers():
    loss, x, direction, want = problem("v3.2")
    assert_close(jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (direction,))[1])(x), want["curvature"])


@slow
def test_gradients_through_a_prefill_for_each_token_are_transformers(monkeypatch):
    monkeypatch.setattr("dsv2.model.transformer.MAX_CONTEXT_CHUNK", 48)  # Up to three chunks, of a possible six.
    tokens = expected("v2")["tokens"]

    def loss(model):
        def step(cache, token):
            return model.prefill(token[:, None], np.ones(2, np.int32), cache)[::-1]

        _, logits = jax.lax.scan(step, model.new_cache(2, 70), tokens.T[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens.T[1:]).mean()

    assert_gradients(jax.jit(jax.grad(loss))(load("v2")), expected("v2", "gradients.npz"))
