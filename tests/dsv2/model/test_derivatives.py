"""Forward mode, second derivatives, and gradients through the cache."""

import jax
import numpy as np
import optax
import pytest

from tests.checkpoints import expected
from tests.models import assert_close, assert_gradients, load

slow = pytest.mark.slow


@slow
def test_a_slope_a_gradient_and_a_hessian_product_are_transformers():
    model, want = load("v3.2", route="mqa"), expected("v3.2", "tuning.npz")
    embeddings = np.asarray(model.embed_tokens.weight)[want["tokens"]]
    given = {"segment_ids": want["segment_ids"], "weights": want["weights"], "balance": 0.5}
    both, direction = (
        jax.value_and_grad(lambda x: model.loss(want["tokens"], embeddings=x, **given)),
        embeddings[..., ::-1],
    )
    (_, gradient), (slope, product) = jax.jit(lambda x: jax.jvp(both, (x,), (direction,)))(embeddings)
    np.testing.assert_allclose(slope, np.vdot(want["gradient.embeddings"], direction), rtol=1e-4)
    assert_close(gradient, want["gradient.embeddings"])
    assert_close(product, want["curvature"])


@slow
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_gradients_through_a_step_for_each_token_are_transformers(kind, monkeypatch):
    monkeypatch.setattr("dsv2.model.transformer.MAX_CONTEXT_CHUNK", 48)  # Up to three chunks, of a possible six.
    tokens = expected("v2")["tokens"]

    def loss(model):
        def step(cache, token):
            if kind == "decode":
                return model.decode(token, cache)[::-1]
            return model.prefill(token[:, None], np.ones(2, np.int32), cache)[::-1]

        _, logits = jax.lax.scan(step, model.new_cache(2, 70), tokens.T[:-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens.T[1:]).mean()

    assert_gradients(jax.jit(jax.grad(loss))(load("v2")), expected("v2", "gradients.npz"))
