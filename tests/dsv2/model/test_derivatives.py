"""Forward mode, second derivatives, and gradients through the cache."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dsv2.model import PrefillPlan, Step, forward, head
from dsv2_kernels.routing import Route
from tests.checkpoints import expected
from tests.models import assert_close, assert_gradients, by_name, load

slow = pytest.mark.slow


def problem(name, **options):
    model, want = load(name, **options), expected(name, "tuning.npz")
    embeddings = np.asarray(model.embed_tokens.weight)[want["tokens"]]
    given = {"segment_ids": want["segment_ids"], "weights": want["weights"], "balance": 0.5}
    return lambda x: model.loss(want["tokens"], embeddings=x, **given), embeddings, embeddings[..., ::-1], want


def test_forward_mode_gives_transformers_slope():
    loss, x, direction, want = problem("v2")
    _, slope = jax.jit(lambda x: jax.jvp(loss, (x,), (direction,)))(x)
    np.testing.assert_allclose(slope, np.vdot(want["gradient.embeddings"], direction), rtol=1e-4)


@slow
@pytest.mark.parametrize(("name", "outer"), [("v2", "reverse"), ("v3.2", "forward")])
def test_a_hessian_product_is_transformers(name, outer):
    loss, x, direction, want = problem(name)
    products = {
        "forward": lambda x: jax.jvp(jax.grad(loss), (x,), (direction,))[1],
        "reverse": jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), direction)),
    }
    assert_close(jax.jit(products[outer])(x), want["curvature"])


def test_a_gradient_flows_through_prefill_into_what_an_earlier_one_cached():
    model, want = load("v2"), expected("v2", "tuning.npz")
    tokens = want["tokens"][:, :12]

    def stepped(model):
        _, cache = model.prefill(tokens[:, :6], np.array([6, 6]), model.new_cache(2, 12))
        return jnp.sin(model.prefill(tokens[:, 6:], np.array([6, 2]), cache)[0]).sum()

    whole = jax.jit(jax.grad(lambda model: jnp.sin(model(tokens)[[0, 1], [11, 7]]).sum()))(model)
    assert_gradients(jax.jit(jax.grad(stepped))(model), by_name(whole))


@slow
def test_gradients_through_many_chunks_of_context_are_transformers():
    model, tokens = load("v3.2"), expected("v3.2")["tokens"]

    def loss(model):
        cache, plan = model.new_cache(2, 70), PrefillPlan(Route.MASKED, 35, 24)

        def half(pages, start):
            step = Step(jnp.full(2, 35), jnp.full(2, start), cache.page_table, plan)
            hidden, pages = forward(model, jax.lax.dynamic_slice_in_dim(tokens, start, 35, 1).ravel(), step, pages)
            return pages, head(model, hidden).reshape(2, 35, -1)

        logits = jnp.hstack(jax.lax.scan(half, cache.pages, jnp.array([0, 35]))[1])
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    assert_gradients(jax.jit(jax.grad(loss))(model), expected("v3.2", "gradients.npz"))
