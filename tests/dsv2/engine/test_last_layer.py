"""A prompt's last layer sends only the rows that are sampled to its experts, unless anything could read the others."""

import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
import dsv2_kernels
from dsv2.engine.inputs import pack
from dsv2.engine.request import Request
from dsv2.engine.scheduler import Chunk, Sequence
from dsv2.engine.shapes import BURST, Shape
from dsv2.engine.step import embed
from dsv2.model import PrefillPlan
from dsv2_kernels.routing import Route
from tests.engines import GREEDY, assert_greedy, ids, plain_logprobs
from tests.models import load


class Passing(nnx.Module):
    """For all that the engine can tell, a user's module mixes the rows."""

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, *arguments):
        return self.layer(*arguments)


@pytest.fixture
def routed(monkeypatch):
    """The rows that chose experts, for each mixture that has run."""
    seen, experts = [], dsv2_kernels.experts

    def watched(x, chosen, *arrays, **more):
        jax.debug.callback(lambda chosen: seen.append(np.flatnonzero(chosen[:, 0] >= 0).tolist()), chosen, ordered=True)
        return experts(x, chosen, *arrays, **more)

    monkeypatch.setattr(dsv2_kernels, "experts", watched)
    return seen


@pytest.mark.parametrize(
    "shape", [Shape(8, 4, PrefillPlan(Route.DENSE, 8, 0)), Shape.decode(8)], ids=["prefill", "decode"]
)
def test_the_sampled_rows_are_the_ends_of_chunks_that_sample(shape):
    def chunk(page, start, count, samples):
        return Chunk(Sequence(Request(ids(9), 10), ids(9), 10, pages=[page]), start, count, samples)

    packed = pack([chunk(0, 6, 3, True), chunk(1, 0, 2, False), chunk(2, 7, 2, True)], shape, 1, {}, 1)
    *_, sampled = embed(load("v2-lite"), jax.numpy.asarray(packed), jax.numpy.zeros((BURST, 2, 8), int), shape)
    assert np.flatnonzero(sampled).tolist() == [2, 6]


def test_only_they_reach_the_last_experts_but_a_scored_prompt_does_whole(routed):
    model, prompts = load("v2-lite"), [ids(9), ids(5)]
    llm = dsv2.LLM(model, cache_tokens=512)
    answers = llm.generate(prompts, max_tokens=1, **GREEDY)
    jax.effects_barrier()
    assert routed[-1] == [8, 13]
    for prompt, done in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, done)

    [done] = llm.generate([prompt := ids(11)], max_tokens=1, prompt_logprobs=0, **GREEDY)
    np.testing.assert_allclose(done.prompt_logprobs, plain_logprobs(model, prompt)[range(10), prompt[1:]], atol=1e-4)


def test_a_last_layer_with_a_users_module_gets_every_row(routed):
    model = nnx.clone(load("v2-lite"))
    model.layers[-1] = Passing(model.layers[-1])
    dsv2.LLM(model, cache_tokens=512).generate([ids(9)], max_tokens=1, **GREEDY)
    jax.effects_barrier()
    assert routed[-1] == list(range(9))
