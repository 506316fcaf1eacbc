import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2_kernels import sample
from dsv2_kernels.sample.noise import gumbel
from dsv2_platforms import Error, assume_device, use_kernels
from tests.recorded import DEVICES

VOCAB, DRAWS = 24, 20_000
LOGITS = np.random.default_rng(0).normal(0, 1.5, VOCAB).astype(np.float32)
compiled = jax.jit(sample)


@pytest.fixture(scope="module", params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    return request.param


def draw(kernel, logits, temperature, top_k, top_p, seeds, positions):
    rows = len(positions)
    logits = np.broadcast_to(np.asarray(logits, np.float32), (rows, np.shape(logits)[-1]))
    options = np.full(rows, temperature, np.float32), np.full(rows, top_k, np.int32), np.full(rows, top_p, np.float32)
    with use_kernels(f"sample={kernel}"):
        return jax.device_get(compiled(logits, *options, np.full((rows, 2), seeds, np.uint32), np.int32(positions)))


def distribution(logits, temperature, top_k, top_p):
    """In float64, a token at a time."""
    logits = np.float64(logits)
    mass = np.exp((logits - logits.max()) / temperature)
    mass *= [top_k == 0 or (logits > logit).sum() < top_k for logit in logits]
    mass *= [top_p == 1 or mass[logits > logit].sum() < top_p * mass.sum() for logit in logits]
    return mass / mass.sum()


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("options", [(1, 0, 1), (0.5, 0, 1), (2, 5, 1), (1, 0, 0.7), (3, 8, 0.6), (1, 99, 1e-9)])
@pytest.mark.parametrize("varying", ["position", "low seed word", "high seed word"])
def test_draws_follow_the_distribution(kernel, options, varying):
    counter = np.arange(DRAWS)
    seeds = np.stack([counter * (varying == f"{word} seed word") for word in ("high", "low")], 1)
    tokens, _ = draw(kernel, LOGITS, *options, seeds, counter * (varying == "position"))
    assert_follows(tokens, distribution(LOGITS, *options))


def test_neighbouring_positions_and_seeds_draw_independently(kernel):
    def tokens(seed, shift):
        return draw(kernel, np.zeros(VOCAB), 1, 0, 1, (0, seed), np.arange(DRAWS) + shift)[0]

    for other in (tokens(0, 1), tokens(1, 0), tokens(1, 1), tokens(1, -1)):
        assert_follows(tokens(0, 0) % 6 * 6 + other % 6, np.full(36, 1 / 36))


def test_tokens_that_tie_with_the_last_one_kept_are_kept(kernel):
    logits = np.r_[2, 0.0, -0.0, 0.0, np.full(VOCAB - 4, -1)]
    for options in ((1, 2, 1), (1, 0, 0.45)):
        tokens, _ = draw(kernel, logits, *options, (1, 2), np.arange(DRAWS))
        assert set(tokens) == {0, 1, 2, 3}


@settings(max_examples=60)
@given(
    logits=st.lists(
        st.integers(-40, 40).map(lambda x: x / 4) | st.just(-np.inf), min_size=VOCAB - 1, max_size=VOCAB - 1
    ),
    temperature=st.sampled_from([0, 1e-30, 0.3, 1, 50]),
    top_k=st.integers(0, VOCAB + 1),
    top_p=st.sampled_from([1e-6, 0.313, 0.917, 1]),
    seed=st.integers(0, 2**32 - 1),
)
def test_a_token_is_allowed_and_has_its_plain_log_probability(kernel, logits, temperature, top_k, top_p, seed):
    logits = np.r_[logits, -3]
    tokens, logprobs = draw(kernel, logits, temperature, top_k, top_p, seed, np.arange(8))
    if temperature:
        assert distribution(logits, temperature, top_k, top_p)[tokens].all()
    else:
        assert (tokens == logits.argmax()).all()
    np.testing.assert_allclose(logprobs, logits[tokens] - np.log(np.exp(logits).sum()), atol=1e-5)


def test_a_row_draws_the_same_alone_as_in_any_batch(kernel):
    rng = np.random.default_rng(1)
    rows = (
        rng.normal(0, 2, (8, VOCAB)),
        rng.choice([0, 0.7, 2], 8),
        rng.choice([0, 6], 8),
        rng.choice([0.8, 1], 8),
        rng.integers(0, 2**32, (8, 2)),
        rng.integers(0, 1000, 8),
    )
    together = draw(kernel, *rows)[0]
    assert together.tolist() == [draw(kernel, *(x[[row]] for x in rows))[0].item() for row in range(8)]
    assert together.tolist() == draw(kernel, *(x[::-1] for x in rows))[0][::-1].tolist()


@pytest.mark.parametrize("broken", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("count", [1, VOCAB])
def test_broken_logits_still_give_a_token_of_the_vocabulary(kernel, broken, count):
    logits = np.r_[LOGITS[count:], np.full(count, broken)]
    tokens, _ = draw(kernel, logits, [0, 1] * 4, [0, 0, 3, 3] * 2, [1] * 4 + [0.5] * 4, 0, np.arange(8))
    assert ((tokens >= 0) & (tokens < VOCAB)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [102400, 262144])
def test_the_cuda_kernel_draws_what_the_portable_one_draws(vocab):
    rng = np.random.default_rng(2)
    options = rng.choice([0, 0.3, 1, 2], 64), rng.choice([0, 1, 50, 5000], 64), rng.choice([0.1, 0.95, 1], 64)
    rows = rng.normal(0, 2, (64, vocab)), *options, rng.integers(0, 2**32, (64, 2)), np.arange(64)
    (got, got_logprobs), (want, want_logprobs) = draw("cuda", *rows), draw("xla", *rows)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_allclose(got_logprobs, want_logprobs, atol=1e-5)


def test_the_noise_has_gumbels_far_tail():
    """The tail decides how often the rare tokens of a large vocabulary are drawn."""
    noise = np.asarray(jax.jit(gumbel, static_argnums=2)(np.zeros((40, 2), np.uint32), np.arange(40), 100_000))
    edges = np.array([-np.inf, -2, 0, 3, 6, 9, 11, np.inf])
    assert np.isfinite(noise).all()
    assert_follows(np.searchsorted(edges, noise.ravel()) - 1, np.diff(np.exp(-np.exp(-edges))))


def test_on_an_accelerator_the_portable_form_has_no_branch_loop_or_sort_and_draws_the_same():
    row = np.ones(8, np.float32)
    rows = np.tile(LOGITS, (8, 1)), row * 2, np.arange(8) * 3, row * 0.8, np.ones((8, 2), np.uint32), np.arange(8)
    with assume_device(DEVICES["TPU v5e"], interpret=True):
        program = jax.jit(functools.partial(sample)).lower(*rows)
    assert not [word for word in ("while", "case", "if", "sort") if f"stablehlo.{word}" in program.as_text()]
    np.testing.assert_array_equal(program.compile()(*rows)[0], draw("xla", *rows)[0])


def test_a_setting_of_the_wrong_shape_is_refused_by_name():
    row = np.ones(2)
    with pytest.raises(Error, match=r"seeds must have shape \[2, 2\]"):
        sample(np.zeros((2, VOCAB)), row, row, row, row, row)
    with pytest.raises(Error, match="logits must be"):
        sample(LOGITS, row, row, row, row, row)
