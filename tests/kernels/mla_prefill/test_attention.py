from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import merge_attention, mla_prefill, pack_mask, quantise_output
from dsv2_kernels.mla_prefill import Signature, reference
from dsv2_platforms import Error
from tests.kernels.mla_prefill.formula import attention, make_spans, random_indices, random_inputs, random_spans

SCALE = 0.3
TOKENS, KEYS = 440, 300


def specified(q, k, v, spans, mask=None):
    return reference(Signature(q.dtype.name, q.shape[2], v.shape[2], SCALE), q, k, v, spans, mask)


attend = jax.jit(partial(mla_prefill, scale=SCALE), static_argnames=["output_scale", "lone"])
pack = jax.jit(partial(pack_mask, queries=TOKENS, keys=KEYS))
both = pytest.mark.parametrize("function", [attend, jax.jit(specified)], ids=["served", "reference"])


def assert_close(got, want, tolerance=2e-5):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(
            np.asarray(ours, np.float64), theirs, rtol=tolerance, atol=tolerance, equal_nan=False
        )


@both
@pytest.mark.parametrize("masked", [False, True])
def test_random_batches_match_the_formula(function, masked):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        inputs = *random_inputs(rng, TOKENS, KEYS), random_spans(rng, 5, TOKENS, KEYS)
        allowed = random_indices(rng, TOKENS, KEYS, 40) if masked else None
        mask = pack(allowed, inputs[3], np.zeros(5, np.int32)) if masked else None
        assert_close(function(*inputs, mask=mask), attention(*inputs, SCALE, allowed))


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-6), (jnp.float16, 2**-9)])
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 3), (150, 1), (150, 3)])
def test_sixteen_bit_inputs_match_the_formula(dtype, tolerance, tokens, heads):
    inputs = *random_inputs(np.random.default_rng(0), tokens, tokens, heads, dtype=dtype), make_spans([tokens])
    out, lse = attend(*inputs)
    assert (out.dtype, lse.dtype) == (dtype, jnp.float32)
    assert_close((out, lse), attention(*inputs, SCALE), tolerance)


def test_each_prompt_of_a_batch_is_as_if_alone():
    spans = make_spans([1, 63, 64, 65, 300])
    inputs = random_inputs(np.random.default_rng(0), 512, 512)
    together, _ = attend(*inputs, spans)
    for start, length in zip(spans.query_starts, spans.query_lens, strict=True):
        alone, lse = attend(*(np.roll(x, -start, axis=0) for x in inputs), make_spans([length]), lone=True)
        assert lse is None
        assert_close([together[start : start + length]], [alone[:length]])


def test_huge_scores_do_not_overflow():
    rng = np.random.default_rng(0)
    q, k, v = random_inputs(rng, TOKENS, KEYS)
    inputs = 300 * q, k, v, random_spans(rng, 5, TOKENS, KEYS)
    assert_close(attend(*inputs), attention(*inputs, SCALE), 1e-3)


def test_context_in_chunks_equals_one_pass():
    q, k, v = random_inputs(np.random.default_rng(0), 40, KEYS)
    query_lens, key_starts, contexts = np.array([25, 10]), np.array([0, 250]), np.array([200, 3])
    merged = attend(q, k, v, make_spans(query_lens, key_starts + contexts, query_lens, [0, 0]))
    for first in range(0, 200, 64):  # The second sequence has no key in the last three chunks.
        lens = np.clip(contexts - first, 0, 64)
        part = attend(q, k, v, make_spans(query_lens, key_starts + np.minimum(first, contexts), lens, lens))
        merged = merge_attention(*merged, *part)
    assert_close(merged, attention(q, k, v, make_spans(query_lens, key_starts, contexts + query_lens, contexts), SCALE))


def test_merging_two_empty_parts_gives_zero_and_finite_gradients():
    empty = jnp.zeros((1, 1, 4)), jnp.full((1, 1), -jnp.inf)
    assert_close(merge_attention(*empty, *empty), empty, 0)
    gradients = jax.grad(lambda parts: merge_attention(*parts)[0].sum())((*empty, *empty))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_quantised_output_equals_quantising_afterwards_and_saturates():
    inputs = *random_inputs(np.random.default_rng(0), 150, 150, 3, dtype=jnp.bfloat16), make_spans([150])
    plain, fused = attend(*inputs)[0], attend(*inputs, output_scale=0.002)[0]
    assert fused.dtype == jnp.float8_e4m3fn
    np.testing.assert_array_equal(fused, quantise_output(plain, 0.002))
    scaled = np.asarray(plain, np.float64) / 0.002
    assert np.abs(scaled).max() > 500
    assert_close([fused], [scaled.clip(-448, 448)], 2**-4)


def loss(function, q, k, v, *rest, **options):
    out, lse = function(q, k, v, *rest, **options)
    return jnp.sum(jnp.sin(out)) + jnp.sum(jnp.where(jnp.isfinite(lse), lse, 0) ** 2)


@pytest.mark.parametrize("masked", [False, True])
def test_gradients_match_those_of_the_reference(masked):
    ours, theirs = (jax.jit(jax.grad(partial(loss, f), (0, 1, 2))) for f in (attend, specified))
    for seed in range(4):
        rng = np.random.default_rng(seed)
        inputs = *random_inputs(rng, TOKENS, KEYS), random_spans(rng, 5, TOKENS, KEYS)
        mask = pack(random_indices(rng, TOKENS, KEYS, 40), inputs[3], np.zeros(5, np.int32)) if masked else None
        assert_close(ours(*inputs, mask=mask), theirs(*inputs, mask=mask), 2e-4)


def test_memory_of_both_passes_is_linear_in_the_length():
    def workspace(length):
        x = jax.ShapeDtypeStruct((length, 2, 16), jnp.float32)
        lowered = jax.jit(jax.grad(partial(loss, attend), (0, 1, 2))).lower(x, x, x, make_spans([length]))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert workspace(32768) < 4.5 * workspace(8192)


Q, K, V = random_inputs(np.random.default_rng(0), 4, 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": K[:, :1]}, r"k float32\[4, 1, 12\]"),
        ({"q": Q[:0]}, "non-empty"),
        ({"v": V.astype(np.float16)}, "one floating-point dtype"),
        ({"spans": make_spans([4])._replace(offsets=np.zeros(2))}, "one entry per sequence"),
        ({"mask": np.ones((1, 4, 4), bool)}, "mask must be int32"),
        ({"spans": make_spans([2, 2]), "lone": True}, "one sequence"),
        ({"scale": -1.0}, "positive"),
        ({"output_scale": 0.0}, "positive"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, cause):
    with pytest.raises(Error, match=cause):
        mla_prefill(**{"q": Q, "k": K, "v": V, "spans": make_spans([4]), "scale": SCALE} | change)
