"""The CUDA attention kernels at sizes that their probes are too small to reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_decode, sample, sparse_mla
from dsv2_platforms import Sm, describe, use_kernels
from tests.kernels.late import drawing_of
from tests.kernels.test_absorbed_attention import formula, padded, paged

pytestmark = pytest.mark.gpu

LATENT, WIDTH, PAGE_SIZE, SCALE = 512, 576, 64, 0.1352337789
decode = jax.jit(partial(mla_decode, scale=SCALE, latent=LATENT))
sparse = jax.jit(partial(sparse_mla, scale=SCALE, latent=LATENT))
each_kernel = pytest.mark.parametrize("heads", [16, 128])


@pytest.fixture(autouse=True)
def no_fallback(heads):
    name = "cuda_wgmma" if heads > 16 and describe().sm == Sm(9, 0) else "cuda_mma"
    with use_kernels(f"mla_decode={name},sparse_mla={name}"):
        yield


def queries(rng, tokens, heads):
    return rng.standard_normal((tokens, heads, WIDTH), np.float32).astype(jnp.bfloat16)


def assert_close(got, q, pages, slots):
    """Head by head. Rounding the weights and the output to bf16 costs up to 2^-8 each; a lost row costs far more."""
    want = formula(q, pages, slots, SCALE, LATENT)
    error = np.linalg.norm(np.asarray(got, np.float64) - want, axis=-1)
    assert (error <= 2**-7 * np.linalg.norm(want, axis=-1)).all()


@each_kernel
@pytest.mark.parametrize(
    "lengths",
    [[20_000], [9000, 0, 1, 63, 64, 65, 300, 2500], [130] * 128, [n * 37 % 90 for n in range(300)]],
    ids=["long", "uneven", "alike", "many"],
)
def test_decode_is_right_however_the_work_is_shared(heads, lengths):
    rng = np.random.default_rng(0)
    pages, table, slots = paged(rng, lengths, 320, PAGE_SIZE, WIDTH)
    q, pages = queries(rng, len(lengths), heads), pages.astype(jnp.bfloat16)
    got = decode(q, pages, table, np.int32(lengths))
    assert_close(got, q, pages, slots)
    np.testing.assert_array_equal(got, decode(q, pages, table, np.int32(lengths)))


@pytest.mark.parametrize(("heads", "tokens"), [(16, 1100), (128, 550)])
def test_sparse_prefill_with_empty_tiles_and_empty_queries(heads, tokens):
    rng = np.random.default_rng(0)
    pages, _, [written] = paged(rng, [1000], 16, PAGE_SIZE, WIDTH)
    slots = padded([rng.permutation(written)[: token % 150] for token in range(tokens)], 200)
    slots[::2] = slots[::2, ::-1]
    q, pages = queries(rng, tokens, heads), pages.astype(jnp.bfloat16)
    assert_close(sparse(q, pages, slots), q, pages, slots)


@each_kernel
def test_scores_that_keep_growing_or_falling(heads):
    rng = np.random.default_rng(0)
    pages, table, slots = paged(rng, [30_000], 469, PAGE_SIZE, WIDTH)
    q = queries(rng, 1, heads)
    pages.reshape(-1, WIDTH)[slots[0], -1] = np.arange(30_000) % 200 - 100
    q[..., -1] = np.linspace(-12, 12, heads)
    pages = pages.astype(jnp.bfloat16)
    assert_close(decode(q, pages, table, np.int32([30_000])), q, pages, slots)


@each_kernel
def test_pages_past_two_to_the_31_elements_give_what_the_first_ones_give(heads):
    rng = np.random.default_rng(0)
    pages, table, slots = paged(rng, [300], 5, PAGE_SIZE, WIDTH)
    q, pages, lengths = queries(rng, 1, heads), pages.astype(jnp.bfloat16), np.int32([300])
    offset = 2**31 // (PAGE_SIZE * WIDTH) + 1
    large = jax.jit(lambda pages: jnp.pad(pages, ((offset, 0), (0, 0), (0, 0)), constant_values=jnp.nan))(pages)

    far = decode(q, large, table + offset, lengths)
    assert_close(far, q, pages, slots)
    np.testing.assert_array_equal(far, decode(q, pages, table, lengths))
    assert_close(sparse(q, large, np.int32(slots) + offset * PAGE_SIZE), q, pages, slots)
    with use_kernels("mla_decode=xla,sparse_mla=xla"):
        assert_close(decode(q, large, table + offset, lengths), q, pages, slots)
        assert_close(sparse(q, large, np.int32(slots) + offset * PAGE_SIZE), q, pages, slots)


@pytest.mark.parametrize("heads", [16])
def test_lengths_that_the_previous_kernel_is_still_writing(heads):
    """The narrow kernel starts on a guess from what the lengths' buffer holds. `sample` lets it start that early."""
    rng = np.random.default_rng(0)
    pages, table, slots = paged(rng, [1500] * 4, 24, PAGE_SIZE, WIDTH)
    q, pages = queries(rng, 4, heads), pages.astype(jnp.bfloat16)
    attend = jax.jit(lambda q, pages, table, *draw: decode(q, pages, table, sample(*draw)[0]))

    for lengths in rng.integers(1500, size=(6, 4)):
        got = attend(*jax.device_put((q, pages, table, *drawing_of(lengths))))
        assert_close(got, q, pages, [own[:length] for own, length in zip(slots, lengths, strict=True)])
