"""An accelerator's shapes: little padding, and none that a warm-up leaves out."""

from functools import cache

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv2.engine.scheduler import Batch, Chunk, Kind
from dsv2.engine.shapes import Buckets
from dsv2.model import abstract_model, planning
from dsv2.presets import PRESETS
from dsv2_platforms import assume_device
from tests.recorded import DEVICES

MODEL = abstract_model(PRESETS["v2-lite"].with_layers(2), jnp.bfloat16)


@cache
def buckets_for(max_batch=None, step_tokens=None):
    return Buckets.choose(MODEL, False, 1 << 40, max_batch, step_tokens)


def shape_of(buckets, kind, counts, start=0):
    return buckets.shape(MODEL, Batch(kind, [Chunk(None, start, count, True) for count in counts], []))


@pytest.mark.parametrize(("tokens", "padded"), [(32, 256), (512, 512), (1500, 1536), (4096, 4096), (5000, 6144)])
def test_a_prompt_is_padded_to_the_next_size(tokens, padded):
    assert shape_of(buckets_for(), Kind.PREFILL, [tokens]).tokens == padded


@given(st.integers(1024, 16384), st.integers(17, 256))
def test_padding_is_at_most_a_third_of_a_long_prefill_and_half_of_a_large_decode_step(tokens, requests):
    assert tokens <= shape_of(buckets_for(), Kind.PREFILL, [tokens]).tokens <= 1.5 * tokens
    assert requests <= shape_of(buckets_for(), Kind.DECODE, [1] * requests).rows < 2 * requests


@given(st.data(), st.sampled_from([None, 3, 100]), st.sampled_from([None, 100, 1800, 7000]), st.integers(2, 20_000))
def test_a_warm_up_has_the_shape_of_every_step(data, max_batch, step_tokens, context):
    buckets = buckets_for(max_batch, step_tokens)
    every, limits = set(buckets.every_shape(MODEL, context)), buckets.limits
    start = data.draw(st.just(0) | st.integers(1, context - 1))
    requests = data.draw(st.just(1) | st.integers(1, limits.step_requests))
    count = data.draw(st.integers(1, min(context - start, limits.step_tokens // requests)))
    assert shape_of(buckets, Kind.PREFILL, [count] * requests, start) in every
    assert shape_of(buckets, Kind.DECODE, [1] * data.draw(st.integers(1, limits.batch))) in every


@pytest.mark.parametrize("mesh", [None, "tensor=4"])
def test_a_warm_up_has_each_route_that_a_lone_prompt_takes_on_hopper(monkeypatch, mesh):
    monkeypatch.setattr(planning, "describe", lambda device: DEVICES["H100"])
    model = abstract_model(PRESETS["v3.2"].with_layers(2), jnp.bfloat16, mesh)
    buckets = Buckets.choose(model, False, 1 << 40, None, 16384)
    with assume_device(DEVICES["H100"]):
        batches = (Batch(Kind.PREFILL, [Chunk(None, 0, count, True)], []) for count in range(128, 16385, 128))
        taken = {buckets.shape(model, batch) for batch in batches}
        assert len({shape.plan.route for shape in taken}) == 3
        assert taken <= set(buckets.every_shape(model, 16384))
