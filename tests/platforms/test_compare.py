"""The comparison passes rounding and nothing worse."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv2_platforms import compare_by_dtype


def compare(got, want):
    return compare_by_dtype(None, (), got, want)


@given(st.integers(0, 999), st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]), st.floats(1e-2, 1e3))
def test_one_bad_element_is_found_and_a_rounding_is_not(seed, dtype, scale):
    random = np.random.default_rng(seed)
    exact = random.normal(size=500) * scale
    want = exact.astype(dtype)
    got = (exact * (1 + float(ml_dtypes.finfo(dtype).eps) * random.uniform(-2, 2, 500))).astype(dtype)
    assert compare(got, want) is None
    got[index := random.integers(500)] += dtype(scale / 3)
    assert "1 of 500 elements: " in compare(got, want) and f"at [{index}]" in compare(got, want)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        (np.float32([np.nan, 1]), np.float32([0, 1])),
        (np.float32([-1e30, 1]), np.float32([-np.inf, 1])),
        (np.float32([1e-9]), np.float32([0])),
        (np.int32([1_000_001]), np.int32([1_000_000])),
        (np.float16([1]), np.float32([1])),
        (np.float32([[1]]), np.float32([1])),
        ((np.float32([1]), None), (np.float32([1]), np.float32([1]))),
    ],
)
def test_what_never_matches(got, want):
    assert compare(want, want) is None
    assert compare(got, want) is not None
