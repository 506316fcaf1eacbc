"""Loading and running the tiny checkpoints through the public interface."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import dsv2
from dsv2.model import PrefillPlan, Step, forward, head
from dsv2_kernels.routing import Route
from tests.checkpoints import CHECKPOINTS

logits_of = jax.jit(dsv2.Model.__call__)
prefill = jax.jit(dsv2.Model.prefill, donate_argnames="cache")
decode = jax.jit(dsv2.Model.decode, donate_argnames="cache")


def load(name, **options):
    return dsv2.load(CHECKPOINTS / name, dtype=jnp.float32, **options)


def greedy(model, tokens, lengths, count):
    logits, cache = prefill(model, tokens, lengths, model.new_cache(len(tokens), max(lengths) + count))
    chosen = []
    for _ in range(count):
        chosen.append(np.argmax(logits, -1))
        logits, cache = decode(model, chosen[-1], cache)
    return np.stack(chosen, 1)


def loss(model, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, :-1], tokens[:, 1:]).mean()


def assert_logits(got, want):
    assert_close(got, want, "logits")


def assert_close(got, want, name=""):
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max(), err_msg=name)


def assert_gradients(gradients, want, prefix=""):
    paths = ((".".join(map(str, path)), leaf) for path, leaf in nnx.to_flat_state(nnx.state(gradients)))
    got = {name: leaf[...] for name, leaf in paths if "e_score" not in name}
    assert len(got) > 20
    for name, gradient in got.items():
        assert_close(gradient, want[prefix + name], name)


def in_chunks(model, tokens, *, context_chunk, route="dense", size=14):
    """Every position's logits, from prefills of `size` tokens over shuffled pages."""
    batch, length = tokens.shape
    cache, plan = model.new_cache(batch, length), PrefillPlan(Route(route), size, context_chunk)
    table = np.random.default_rng(0).permutation(cache.page_table.size).reshape(batch, -1).astype(np.int32)
    pages, logits = cache.pages, []
    for start in range(0, length, size):
        step = Step(np.full(batch, size, np.int32), np.full(batch, start, np.int32), table, plan)
        chunk, pages = _step(model, tokens[:, start : start + size].ravel(), step, pages)
        logits.append(chunk.reshape(batch, size, -1))
    return np.concatenate(logits, 1)


@jax.jit
def _step(model, tokens, step, pages):
    hidden, pages = forward(model, tokens, step, pages)
    return head(model, hidden), pages
