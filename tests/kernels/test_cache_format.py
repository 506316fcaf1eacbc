"""The fp8 cache's rows, and the operations that write and read them, against NumPy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2_kernels import mla_absorb, mla_decode, sparse_mla
from dsv2_kernels.cache_format import CacheFormat
from dsv2_kernels.mla_absorb import OPERATION as ABSORB
from dsv2_kernels.mla_absorb.reference import compare, examples, reference
from dsv2_platforms import Error
from tests.kernels.float64 import through_fp8, wide
from tests.kernels.test_absorbed_attention import formula, padded, paged

pack, unpack = (jax.jit(method, static_argnums=0) for method in (CacheFormat.pack, CacheFormat.unpack))


def test_a_row_of_the_v2_family_has_its_documented_layout():
    format, row = CacheFormat("bfloat16", 512, 64, "fp8"), np.zeros(576, jnp.bfloat16)
    row[[0, 1, 511, 512, 575]] = 7, -(2.0**-15), 1 / 64, 1, -2
    want = np.zeros(656, np.uint8)
    want[[0, 1, 511]] = 0x7E, 0x81, 0x38
    want[512:640].view("<u2")[[0, -1]] = 0x3F80, 0xC000
    want[640:644].view("<f4")[0] = 1 / 64
    np.testing.assert_array_equal(pack(format, row), want)
    assert (format.row_bytes, replace(format, cache_dtype=None).row_bytes) == (656, 1152)


@settings(max_examples=40, deadline=None)
@given(st.sampled_from(["float32", "bfloat16", "float16"]), st.sampled_from([0, 6]), st.integers(0, 2**32))
def test_latents_of_any_size_are_rounded_to_the_nearest_code_and_keys_are_kept(dtype, rope, seed):
    rng, format = np.random.default_rng(seed), CacheFormat(dtype, 11, rope, "fp8")
    reach = 8 if dtype == "float16" else 40
    rows = rng.standard_normal((9, 11 + rope)) * 2.0 ** rng.integers(-12, 1, (9, 11 + rope))
    rows[0], rows[1, 0], rows[2, 0] = 0, 7, -7.04  # The largest value for a scale, and one just above it.
    rows = (rows * 2.0 ** rng.integers(-reach, reach, (9, 1))).astype(dtype)
    want = np.concatenate([through_fp8(rows[:, :11]), rows[:, 11:]], -1).astype(dtype)
    np.testing.assert_array_equal(wide(unpack(format, pack(format, rows))), wide(want))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_latent_that_is_not_finite_does_not_come_back_finite(bad):
    format, rows = CacheFormat("float32", 11, 6, "fp8"), np.ones((9, 17), np.float32)
    rows[0, 3] = bad
    got = unpack(format, pack(format, rows))
    assert np.isnan(got[0, :11]).all() and (got[1:] == 1).all()


def test_attention_reads_the_rounded_rows_and_ignores_unwritten_ones():
    rng, format, lengths = np.random.default_rng(0), CacheFormat("float32", 10, 6, "fp8"), [200, 0, 7]
    q = rng.standard_normal((3, 3, 16), np.float32)
    rows, table, slots = paged(rng, lengths, table_width=61)
    pages = pack(format, rows)
    rows[..., :10] = through_fp8(rows[..., :10])
    decode, sparse = (jax.jit(partial(each, scale=0.4, latent=10)) for each in (mla_decode, sparse_mla))
    np.testing.assert_allclose(decode(q, pages, table, np.int32(lengths)), formula(q, rows, slots), atol=1e-5)
    np.testing.assert_allclose(sparse(q, pages, padded(slots, 200)), formula(q, rows, slots), atol=1e-5)


def test_the_gate_compares_written_rows_by_value():
    signature = replace(ABSORB.signatures[0], cache_dtype="fp8")
    [arrays] = examples(signature)
    queries, pages = want = jax.device_get(jax.jit(partial(reference, signature))(*arrays))
    written = np.divmod(arrays[-1][arrays[-1] >= 0], pages.shape[1])

    def fault(columns, change):
        got = pages.copy()
        got[(*written, columns)] = change(got[(*written, columns)])
        return compare(signature, arrays, (queries, got), want)

    assert fault(slice(5, 6), lambda codes: codes ^ 1) is None
    assert "latent" in fault(slice(0, 512), lambda codes: codes & 0xFE)  # Cut short, not rounded.
    assert "latent" in fault(slice(642, 643), lambda scale: scale ^ 0x80)
    assert "output 1" in fault(slice(512, 640), np.zeros_like)


def test_refusals():
    q, pages = jnp.ones((2, 3, 16)), jnp.zeros((1, 4, 32), jnp.uint8)
    with pytest.raises(Error, match=r"fp8 row of 10\+6 values has 48 bytes"):
        sparse_mla(q, pages, jnp.zeros((2, 1), int), scale=1, latent=10)
    with pytest.raises(Error, match=r"pages has shape \(1, 4, 32\), not \(1, 4, 48\)"):
        mla_absorb(q, *map(jnp.ones, ((2, 16), 10, (36, 10), (2, 3), (2, 3))), pages, jnp.arange(2))
    with pytest.raises(Error, match=r"cache_dtype must be .* not 'int8'"):
        CacheFormat("float32", 10, 6, "int8")
