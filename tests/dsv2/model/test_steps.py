"""The pure steps and `model(tokens)`: chunks, padding, transformations and refusals."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import page_bytes
from dsv2.presets import PRESETS
from tests.checkpoints import expected
from tests.models import assert_logits, decode, in_chunks, load, logits_of, prefill


@pytest.fixture(scope="module")
def model():
    return load("v3")


@pytest.fixture(scope="module")
def want():
    return expected("v3")


def test_context_of_many_chunks_equals_one_pass(model, want):
    assert_logits(in_chunks(model, want["tokens"], context_chunk=24), want["logits"])


def test_prefill_continues_a_cache_whose_unwritten_rows_are_nan(model, want):
    tokens, cache = want["tokens"], model.new_cache(2, 76)
    cache = replace(cache, pages=jax.tree.map(lambda pages: pages * jnp.nan, cache.pages))
    _, cache = prefill(model, tokens, np.array([63, 1]), cache)
    rest = np.stack([np.roll(tokens[0], -63), np.roll(tokens[1], -1)])
    logits, cache = prefill(model, rest, np.array([2, 63]), cache)
    assert_logits(logits, want["logits"][[0, 1], [64, 63]])
    logits, cache = decode(model, tokens[[0, 1], [65, 64]], cache)
    assert_logits(logits, want["logits"][[0, 1], [65, 64]])
    assert cache.lengths.tolist() == [66, 65]


@pytest.mark.slow
def test_prompts_around_a_page_boundary_are_each_as_if_alone(model):
    lengths = np.array([1, 63, 64, 65, 300])
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (5, 300))
    together, _ = prefill(model, tokens, lengths, model.new_cache(5, 300))
    alone = [logits_of(model, row[None])[0, length - 1] for row, length in zip(tokens, lengths, strict=True)]
    assert_logits(together, np.stack(alone))


def test_the_cache_is_donated_and_holds_only_latents(model, want):
    cache = model.new_cache(2, 76)
    config, [first, *_] = model.config, cache.pages
    assert first.latents.shape == (4, 64, config.kv_lora_rank + config.qk_rope_head_dim)
    decode(model, want["tokens"][:, 0], cache)
    assert first.latents.is_deleted()
    assert page_bytes(PRESETS["v2-lite"], jnp.bfloat16) == 64 * 31_104


def test_a_tpus_padded_rows_count_towards_the_cache(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert page_bytes(PRESETS["v2-lite"], jnp.bfloat16) == 64 * 27 * 640 * 2


@pytest.mark.slow
def test_decode_and_prefill_share_the_latent_norms_epsilon(want):
    model, tokens = load("v3"), want["tokens"]
    for layer in model.layers:
        layer.self_attn.kv_a_layernorm.eps = 2.0
    _, cache = prefill(model, tokens, np.array([9, 9]), model.new_cache(2, 76))
    stepped, _ = decode(model, tokens[:, 9], cache)
    assert_logits(stepped, prefill(model, tokens, np.array([10, 10]), model.new_cache(2, 76))[0])
    assert np.abs(stepped - want["logits"][:, 9]).max() > 0.01 * np.abs(stepped).max()


def test_padding_on_either_side_changes_nothing(model, want):
    tokens, mask = want["tokens"].copy(), np.ones((2, 70), bool)
    tokens[0], mask[0, :9] = np.roll(tokens[0], 9), False
    tokens[1, 40:], mask[1, 40:] = -100, False
    logits = logits_of(model, tokens, mask)
    assert_logits(logits[0, 9:], want["logits"][0, :61])
    assert_logits(logits[1, :40], want["logits"][1, :40])
    assert not np.asarray(logits)[~mask].any()


@pytest.mark.parametrize("name", ["v3", pytest.param("glm-5.2", marks=pytest.mark.slow)])
def test_vmap(name):
    want = expected(name)
    mapped = jax.jit(jax.vmap(dsv2.Model.__call__, (None, 0)))(load(name), want["tokens"][:, None])
    assert_logits(mapped[:, 0], want["logits"])


def test_flaxs_vmap_takes_the_call_with_an_axis_for_each_argument(model, want):
    mapped = nnx.vmap(dsv2.Model.__call__, in_axes=(None, 0, None))
    assert jax.eval_shape(mapped, model, want["tokens"][:, None]).shape == (2, 1, 70, 100)


@pytest.mark.slow
def test_without_jit(model, want):
    assert_logits(model(want["tokens"].tolist()), want["logits"])


def test_a_compiled_step_gives_nan_where_it_cannot_raise(model, want):
    cache = model.new_cache(2, 76)
    logits, _ = decode(model, want["tokens"][:, 0], replace(cache, lengths=jnp.array([76, 0])))
    assert np.isnan(logits[0]).all()
    assert_logits(logits[1], want["logits"][1, 0])
    logits, _ = decode(model, np.array([-1, model.config.vocab_size], np.int32), model.new_cache(2, 76))
    assert np.isnan(logits).all()


def test_an_unknown_id_in_a_compiled_step_spoils_only_its_own_sequence_and_for_good(model, want):
    tokens = want["tokens"].copy()
    tokens[1, 30] = -1
    logits = logits_of(model, tokens, np.ones((2, 70), bool))
    assert_logits(logits[0], want["logits"][0])
    assert np.isnan(logits[1]).all()
    logits, cache = prefill(model, tokens, np.array([63, 40]), model.new_cache(2, 76))
    later, _ = decode(model, tokens[:, 63], cache)
    assert_logits(np.stack([logits[0], later[0]]), want["logits"][0, 62:64])
    assert np.isnan(logits[1]).all() and np.isnan(later[1]).all()


def test_segment_ids_as_a_compiled_calls_mask_spoil_their_sequence(model, want):
    ids = np.ones((2, 70), np.int32)
    ids[0, 30:] = 2
    logits = logits_of(model, want["tokens"], ids)
    assert np.isnan(logits[0]).all()
    assert_logits(logits[1], want["logits"][1])
    with pytest.raises(dsv2.Error, match="segment_ids="):
        jax.eval_shape(lambda model: model(want["tokens"], ids), model)


def test_a_caches_size_may_be_computed_from_arrays(model):
    cache = model.new_cache(np.int64(2), jnp.array([60, 5]).max() + 16)
    assert (type(cache.capacity), cache.capacity) == (int, 76)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m([1, 2]), r"tokens must be integers of shape \[batch, length\], not int32\[2\]"),
        (lambda m: m([[1.0]]), "tokens must be integers"),
        (lambda m: m([[1], [1, 2]]), "tokens must be an array"),
        (lambda m: m([[1, 7000]]), "token ids must lie between 0 and 99, but one is 7000"),
        (lambda m: m(np.array([[2**32 + 1]])), "one is 4294967297"),
        (lambda m: m([[1]], mask=[True]), "mask has shape"),
        (lambda m: m([[1, 2]], mask=[[0, -np.inf]]), "mask must be 1 or true at tokens"),
        (lambda m: m([[1, 2]], mask=[[1], [1, 1]]), "mask must be an array"),
        (lambda m: m.new_cache(1, 8.5), "whole number"),
        (lambda m: m.decode([1], None), "new_cache"),
        (lambda m: dsv2.Model("v2-lite", rngs=None), "must be a dsv2.Config"),
        (lambda m: dsv2.Model(m.config, rngs=jax.random.key(0)), r"nnx\.Rngs\(0\)"),
        (lambda m: m.new_cache(1, 2000), "context of 1024"),
        (lambda m: m.new_cache(0, 8), "positive"),
        (lambda m: m.prefill([[1, 2]], [3], m.new_cache(1, 8)), "lengths must lie between 0 and 2"),
        (lambda m: m.prefill([[1, 2]], [2], m.new_cache(1, 1)), "lengths in this cache must lie between 0 and 1"),
        (lambda m: m.decode([1, 2], m.new_cache(1, 8)), "the cache holds 1 sequences"),
        (lambda m: dsv2.Model(m.config, dtype="int8", rngs=None), "dtype must be"),
        (lambda m: dsv2.Model(m.config, dtype="half-ish", rngs=None), "dtype must be"),
    ],
)
def test_refusals(model, call, message):
    with pytest.raises(dsv2.Error, match=message):
        call(model)
