"""The fp8 cache, against a plain pass of the same model whose latents NumPy rounds."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import abstract_model, export_step, page_bytes
from dsv2.presets import PRESETS
from tests.checkpoints import expected
from tests.kernels.float64 import through_fp8
from tests.models import assert_logits, decode, load, logits_of, prefill


class Rounded(nnx.Module):
    def __init__(self, norm):
        self.norm = norm

    def __call__(self, x):
        return jax.pure_callback(lambda latents: through_fp8(latents).astype(np.float32), jax.typeof(x), self.norm(x))


def rounded_logits(name, tokens, **options):
    model = load(name, **options)
    for layer in model.layers:
        layer.self_attn.kv_a_layernorm = Rounded(layer.self_attn.kv_a_layernorm)
    return np.asarray(logits_of(model, tokens))


@pytest.fixture(scope="module")
def v3():
    tokens = expected("v3")["tokens"]
    return load("v3"), tokens, rounded_logits("v3", tokens)


def check_steps(model, tokens, want):
    """A prefill, another on its cached rows, and a decode step on both."""
    logits, cache = prefill(model, tokens, np.array([63, 1]), model.new_cache(2, 76, cache_dtype="fp8"))
    assert_logits(logits, want[[0, 1], [62, 0]])
    rest = np.stack([np.roll(tokens[0], -63), np.roll(tokens[1], -1)])
    logits, cache = prefill(model, rest, np.array([2, 30]), cache)
    assert_logits(logits, want[[0, 1], [64, 30]])
    logits, cache = decode(model, tokens[[0, 1], [65, 31]], cache)
    assert_logits(logits, want[[0, 1], [65, 31]])


def test_every_step_sees_the_rounded_latents(v3):
    model, tokens, want = v3
    check_steps(model, tokens, want)
    assert np.abs(want - expected("v3")["logits"]).max() > 1e-2 * np.abs(want).max()


@pytest.mark.slow
def test_a_sparse_model():
    tokens = expected("v3.2")["tokens"]
    check_steps(load("v3.2", route="masked"), tokens, rounded_logits("v3.2", tokens, route="masked"))


@pytest.mark.slow
def test_on_eight_devices(v3):
    check_steps(load("v3", mesh="tensor=4,expert=2"), *v3[1:])


@pytest.mark.slow
def test_an_exported_step(v3):
    model, tokens, want = v3
    cache = model.new_cache(2, 76, "fp8")
    step = jax.export.deserialize(export_step(dsv2.Model.decode, model, tokens[:, 0], cache).serialize())
    assert_logits(step.call(jax.tree.leaves(model), tokens[:, 0], cache)[0], want[:, 0])


@pytest.mark.slow
def test_the_engine_copies_and_reuses_fp8_pages(v3):
    model, tokens, want = v3
    llm = dsv2.LLM(model, cache_dtype="fp8")
    logprobs = jax.nn.log_softmax(want[0])
    first, again = (llm.generate([tokens[0, :n].tolist()], max_tokens=1, temperature=0)[0] for n in (70, 73))
    assert again.cached_tokens > 64  # Part of a page, which is copied.
    np.testing.assert_allclose([first.logprobs[0], again.logprobs[0]], logprobs[np.array([69, 72])].max(-1), atol=1e-4)


def test_a_page_takes_the_bytes_that_the_plan_counts(v3):
    model = v3[0]
    held = sum(array.nbytes for array in jax.tree.leaves(model.new_cache(1, 64, "fp8").pages))
    assert held == page_bytes(model.config, model.dtype, cache_dtype="fp8")
    assert page_bytes(PRESETS["v2-lite"], "bfloat16", cache_dtype="fp8") == 64 * 27 * 656
    assert page_bytes(PRESETS["v3.2"], "bfloat16", cache_dtype="fp8") == 64 * 61 * (656 + 256)


def test_refusals(v3):
    model, tokens, _ = v3
    with pytest.raises(dsv2.Error, match="cache_dtype must be"):
        model.new_cache(1, 8, "int4")
    with pytest.raises(dsv2.Error, match="cache_dtype must be"):
        dsv2.LLM("no/such-model", cache_dtype=np.uint8)
    with pytest.raises(dsv2.Error, match="made for another model or dtype"):
        model.prefill(tokens, [5, 5], abstract_model(model.config, "bfloat16").new_cache(2, 76, "fp8"))
    cache = model.new_cache(2, 76, "fp8")
    for step in (lambda m: m.decode(tokens[:, 0], cache), lambda m: m.prefill(tokens, np.array([5, 5]), cache)):
        with pytest.raises(dsv2.Error, match="no derivative passes"):
            jax.eval_shape(nnx.grad(lambda m, step=step: step(m)[0].sum()), model)
