"""The CUDA kernels on an fp8 cache, through the gate, at sizes and magnitudes that their probes do not reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_absorb, mla_decode, sample, sparse_mla
from dsv2_kernels.cache_format import CacheFormat
from dsv2_platforms import use_kernels
from tests.kernels.float64 import drawing, through_fp8, wide
from tests.kernels.late import drawing_of
from tests.kernels.test_absorbed_attention import formula, padded, paged
from tests.kernels.test_cache_format import pack, unpack

pytestmark = pytest.mark.gpu

SCALE = 0.1147213868
V2, DEFAULT_MODEL = CacheFormat("bfloat16", 512, 64, "fp8"), CacheFormat("bfloat16", 192, 192, "fp8")
FLOAT16 = CacheFormat("float16", 512, 64, "fp8")


@pytest.fixture(autouse=True)
def no_fallback():
    with use_kernels("mla_absorb=cuda,mla_decode=cuda_mma,sparse_mla=cuda_mma"):
        yield


def problem(format, heads, lengths, size=1.0):
    """Latents of about that size, with queries to match. Gives the rows both packed and as NumPy rounds them."""
    rng, latent = np.random.default_rng(0), format.latent
    rows, table, slots = paged(rng, lengths, 160, 64, latent + format.rope)
    q = rng.standard_normal((len(lengths), heads, rows.shape[2]))
    rows[..., :latent] *= size * 2.0 ** rng.integers(-3, 1, (*rows.shape[:2], 1))
    q[..., :latent] /= size
    q, rows = q.astype(format.dtype), rows.astype(format.dtype)
    rounded = np.concatenate([through_fp8(rows[..., :latent]), wide(rows[..., latent:])], -1)
    return q, pack(format, rows), table, slots, formula(q, rounded, slots, SCALE, latent)


def assert_close(got, want):
    """Head by head, to the rounding of the weights and the output."""
    assert (np.linalg.norm(wide(got) - want, axis=-1) <= 2**-7 * np.linalg.norm(want, axis=-1)).all()


@pytest.mark.parametrize(
    ("format", "heads", "sizes"),
    [(V2, 16, (1, 2.0**-40, 2.0**40)), (FLOAT16, 20, (1, 2.0**-8, 2.0**10)), (DEFAULT_MODEL, 9, (1,))],
    ids=["v2", "float16", "default"],
)
def test_decode(format, heads, sizes):
    decode = jax.jit(partial(mla_decode, scale=SCALE, latent=format.latent))
    uneven, many = [9000, 0, 1, 63, 64, 65, 300, 2500], [n * 37 % 90 for n in range(200)]
    for lengths, size in [(many, 1), *((uneven, size) for size in sizes)]:
        q, pages, table, _, want = problem(format, heads, lengths, size)
        assert_close(decode(q, pages, table, np.int32(lengths)), want)


def test_lengths_that_the_previous_kernel_is_still_writing():
    """As for a plain cache, with rows enough that tiles copied in bulk follow the one that was guessed."""
    q, pages, table, slots, _ = problem(V2, 16, [9000] * 4)
    rows = wide(unpack(V2, pages))

    @jax.jit
    def attend(q, pages, table, *draw):
        return mla_decode(q, pages, table, sample(*draw)[0], scale=SCALE, latent=512)

    for lengths in np.random.default_rng(0).integers(4000, 9000, size=(6, 4)):
        seen = [own[:length] for own, length in zip(slots, lengths, strict=True)]
        got = attend(*jax.device_put((q, pages, table, *drawing_of(lengths))))
        assert_close(got, formula(q, rows, seen, SCALE, 512))


def test_sparse_and_rows_past_four_gigabytes():
    q, pages, _, slots, want = problem(V2, 16, [n % 50 for n in range(300)])
    offset = 2**32 // pages[0].size + 1
    large = jax.jit(lambda pages: jnp.pad(pages, ((offset, 0), (0, 0), (0, 0)), constant_values=255))(pages)
    far = padded([own + 64 * offset for own in slots], 70)
    assert_close(jax.jit(partial(sparse_mla, scale=SCALE, latent=512))(q, large, far), want)


@pytest.mark.parametrize(
    ("format", "nope", "tokens"),
    [(V2, 128, 70), (FLOAT16, 128, 8), (DEFAULT_MODEL, 0, 8)],
    ids=["v2", "float16", "default"],
)
def test_written_rows_are_the_plain_ones_rounded(format, nope, tokens):
    draw, latent, rope = drawing(format.dtype), format.latent, format.rope
    kv, norm = draw(tokens, latent + rope), draw(latent) * (2.0 ** (np.arange(latent) % 19 - 12)).astype(format.dtype)
    kv[1, :latent], kv[2, 5] = 0, np.nan
    turns = np.full((tokens, rope // 2), 0.5**0.5, np.float32)
    arrays, slots = (
        (draw(tokens, 2, nope + rope), kv, norm, draw(2 * nope + 32, latent), turns, turns),
        np.arange(tokens),
    )
    _, stored = jax.jit(mla_absorb)(*arrays, np.full((2, 64, format.stored_width), 255, np.uint8), slots)
    _, plain = jax.jit(mla_absorb)(*arrays, np.zeros((2, 64, latent + rope), format.dtype), slots)
    got, plain = (wide(pages).reshape(128, -1)[:tokens] for pages in (unpack(format, stored), plain))
    want = np.concatenate([through_fp8(plain[:, :latent]), plain[:, latent:]], -1).astype(format.dtype)
    np.testing.assert_array_equal(got, wide(want))
    assert (np.reshape(stored, (128, -1))[tokens:] == 255).all()
