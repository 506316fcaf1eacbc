"""The three routes of a sparse prefill, judged by the operations that the traced program really calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2.model import abstract_model
from dsv2.model.planning import route_for
from dsv2.presets import PRESETS
from dsv2_kernels.routing import rule
from dsv2_platforms import calls_of, use_kernels
from tests.checkpoints import expected
from tests.models import assert_logits, in_chunks, load, logits_of


def calls(function, *arguments):
    return [(operation.name, signature) for operation, signature in calls_of(function, *arguments)]


def route_of(function, *arguments):
    called = calls(function, *arguments)
    routes = {"mqa" for name, _ in called if name == "sparse_mla"}
    routes |= {"masked" if signature.masked else "dense" for name, signature in called if name == "mla_prefill"}
    [route] = routes
    return route


@pytest.mark.parametrize("name", ["glm-5.2", pytest.param("v3.2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("route", ["masked", "mqa"])
def test_sparse_routes_match_transformers_with_and_without_cached_context(name, route):
    model, want = load(name, route=route), expected(name)
    assert route_of(logits_of, model, want["tokens"]) == route
    assert_logits(logits_of(model, want["tokens"]), want["logits"])
    assert_logits(in_chunks(model, want["tokens"], context_chunk=24, route=route), want["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("route", [None, "dense", "masked", "mqa"])
def test_every_route_is_dense_attention_within_the_top_k(route):
    model, want = load("v3.2", route=route), expected("v3.2")
    tokens, logits = want["tokens"][:, :12], want["logits"][:, :12]
    assert route_of(logits_of, model, tokens) == (route or "dense")
    assert_logits(logits_of(model, tokens), logits)
    assert_logits(in_chunks(model, tokens, context_chunk=5, route=route or "dense", size=4), logits)


def test_decode_always_gathers():
    model = load("v3.2", route="masked")
    assert route_of(type(model).decode, model, np.array([1]), model.new_cache(1, 8)) == "mqa"


def test_shared_layers_run_no_indexer():
    model = load("glm-5.2")
    own = list(model.config.indexer.layers)
    assert False in own
    assert [layer.self_attn.indexer is not None for layer in model.layers] == own
    assert [pages.index_keys is not None for pages in model.new_cache(1, 8).pages] == own


def test_a_mask_that_would_not_fit_is_never_allocated():
    model = abstract_model(PRESETS["v3.2"].with_layers(1), jnp.bfloat16, route="masked")
    assert route_of(logits_of, model, jax.ShapeDtypeStruct((1, 32768), jnp.int32)) == "masked"
    rule._warn_that_the_mask_is_too_large.cache_clear()
    with pytest.warns(RuntimeWarning, match="128 MiB"):
        assert route_of(logits_of, model, jax.ShapeDtypeStruct((1, 32769), jnp.int32)) == "mqa"


@pytest.mark.parametrize(
    ("name", "length", "cached", "fused"),
    [("v3", 70, False, True), ("v3", 70, True, False), ("v3.2", 12, False, True), ("v3.2", 13, False, False)],
)
def test_the_kernel_quantises_only_a_final_dense_result(name, length, cached, fused):
    model, tokens = load(name, route="masked" if length == 13 else None), expected(name)["tokens"][:, :length]
    for layer in model.layers:
        layer.self_attn.output_scale = 0.05
    if cached:
        called = calls(type(model).prefill, model, tokens, np.array([length] * 2), model.new_cache(2, 140))
    else:
        called = calls(logits_of, model, tokens)
    assert {signature.output_scale for op, signature in called if op == "mla_prefill"} == {0.05 if fused else None}


@pytest.mark.slow
def test_quantising_after_the_merge_gives_the_same_result():
    model, want = load("v3"), expected("v3")
    model.layers[0].self_attn.output_scale = 0.05
    fused = logits_of(model, want["tokens"])
    assert np.abs(fused - want["logits"]).max() > 1e-3 * np.abs(fused).max()
    assert_logits(in_chunks(model, want["tokens"], context_chunk=24), fused)


@pytest.mark.parametrize(("force", "length", "route"), [(None, 2048, "dense"), ("mqa", 4096, "mqa")])
def test_the_masked_kernel_is_not_probed_for_another_route(monkeypatch, force, length, route):
    model = abstract_model(PRESETS["v3.2"].with_layers(1), jnp.bfloat16, route=force)
    monkeypatch.setattr("dsv2_platforms.gate.verdict_on", lambda entry: pytest.fail("probed"))
    assert route_for(model, 1, length, 0, length, length).route.value == route


def test_without_a_masked_kernel_the_route_is_mqa():
    model = abstract_model(PRESETS["v3.2"].with_layers(1), jnp.bfloat16, route="masked")
    with use_kernels("mla_prefill=cudnn"):
        assert route_for(model, 1, 4096, 0, 4096, 4096).reason == "no masked kernel is registered"
