import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2_kernels import index_topk
from dsv2_kernels.index_topk.reference import Signature, compare, examples, reference
from dsv2_platforms import Error, use_kernels

compiled = jax.jit(index_topk, static_argnames="k")
SMALL = {"heads": 3, "width": 8, "page_size": 4, "dtype": np.float32}
REAL = {"heads": 64, "width": 128, "page_size": 64, "dtype": jnp.bfloat16}


def problem(query_lens, context_lens, *, tokens, table_width, heads, width, page_size, dtype, seed=0):
    """Small integers: every score is exact in any order of summation, and many tie."""
    rng = np.random.default_rng(seed)
    lengths = np.add(query_lens, context_lens)
    keys = [rng.integers(-2, 3, (length, width), np.int8) for length in lengths]
    table = rng.permutation(len(lengths) * table_width).reshape(-1, table_width).astype(np.int32)
    pages = np.full((table.size, page_size, width), np.nan, dtype)
    for row, own in zip(table, keys, strict=True):
        pages[row[np.arange(len(own)) // page_size], np.arange(len(own)) % page_size] = own
    q, weights = rng.integers(-2, 3, (tokens, heads, width), np.int8), rng.integers(-2, 3, (tokens, heads))
    return (q.astype(dtype), np.float32(weights), pages, table, np.int32(query_lens), np.int32(context_lens)), keys


def assert_is_the_formula(got, arrays, keys, k, rows=None):
    q, weights, _, _, query_lens, context_lens = arrays
    queries = [(b, context_lens[b] + i) for b, count in enumerate(query_lens) for i in range(count)]
    got = np.asarray(got)
    for row in range(len(queries)) if rows is None else rows:
        sequence, position = queries[row]
        scores = np.maximum(np.float64(keys[sequence][: position + 1]) @ np.float64(q[row]).T, 0) @ weights[row]
        want = np.argsort(-scores, kind="stable")[:k].tolist()
        assert sorted(got[row].tolist()) == sorted(want + [-1] * (k - len(want))), f"row {row}"
    assert (got[len(queries) :] == -1).all()


@settings(max_examples=30)
@given(
    query_lens=st.lists(st.integers(0, 24), min_size=3, max_size=3).map(lambda lens: [2 * lens[0], *lens[1:]]),
    context_lens=st.lists(st.integers(0, 12) | st.integers(240, 600), min_size=3, max_size=3),
    seed=st.integers(0, 99),
)
def test_any_batch_gives_the_formulas_top_k_with_ties_to_the_earlier(query_lens, context_lens, seed):
    arrays, keys = problem(query_lens, context_lens, tokens=96, table_width=163, seed=seed, **SMALL)
    assert_is_the_formula(compiled(*arrays, k=10), arrays, keys, 10)


def test_decode_with_a_table_shorter_than_k():
    arrays, keys = problem([1, 1, 1], [7, 0, 3], tokens=3, table_width=2, **SMALL)
    assert_is_the_formula(compiled(*arrays, k=10), arrays, keys, 10)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("query_lens", "context_lens", "tokens", "table_width"),
    [
        ([1], [131071], 1, 2048),
        ([1] * 40, [137 * i for i in range(40)], 40, 96),
        ([701, 0, 2, 514], [2000, 0, 9000, 66000], 1300, 1280),  # More rows than the workspace has.
    ],
)
def test_the_cuda_kernel_gives_the_formulas_top_k(query_lens, context_lens, tokens, table_width):
    arrays, keys = problem(query_lens, context_lens, tokens=tokens, table_width=table_width, **REAL)
    with use_kernels("index_topk=cuda"):
        got = compiled(*arrays, k=2048)
    rows = np.unique(np.linspace(0, sum(query_lens) - 1, 12, dtype=int))
    assert_is_the_formula(got, arrays, keys, 2048, rows)
    with use_kernels("index_topk=xla"):
        np.testing.assert_array_equal(np.sort(got), np.sort(compiled(*arrays, k=2048)))


def test_the_portable_workspace_does_not_grow_with_the_length():
    def workspace(length):
        floats = [jax.ShapeDtypeStruct(s, np.float32) for s in ((length, 3, 8), (length, 3), (length // 4, 4, 8))]
        integers = [jax.ShapeDtypeStruct(s, np.int32) for s in ((1, length // 4), (1,), (1,))]
        return compiled.lower(*floats, *integers, k=10).compile().memory_analysis().temp_size_in_bytes

    assert workspace(131072) <= 1.1 * workspace(1024) < 1 << 20


def test_no_gradient_flows_through_the_choice():
    (q, *rest), _ = problem([1, 1, 1], [7, 0, 3], tokens=3, table_width=2, **SMALL)
    gradient = jax.jit(jax.grad(lambda q: q.sum() + index_topk(q, *rest, k=10).sum()))(q)
    np.testing.assert_array_equal(gradient, np.ones_like(q))


def test_the_gates_comparison_allows_any_order_and_nothing_else():
    signature = Signature("float32", 3, 8, 10, 4)
    arrays = examples(signature)[0]
    want = np.asarray(jax.jit(functools.partial(reference, signature))(*arrays))
    assert compare(signature, arrays, want[:, ::-1], want) is None
    last = arrays[4].sum() - 1
    unchosen = np.setdiff1d(np.arange(100), want[last])[0]
    for row, wrong in ((last, unchosen), (last, want[last, 1]), (last, -1), (last, 10**6), (0, 1), (last + 1, 0)):
        got = want.copy()
        got[row, 0] = wrong
        assert f"row {row} " in compare(signature, arrays, got, want)


def test_arrays_that_do_not_belong_together_are_refused():
    (q, weights, pages, table, new, cached), _ = problem([1], [7], tokens=1, table_width=2, **SMALL)
    with pytest.raises(Error, match=r"weights \[T, H\]"):
        index_topk(q, weights[:, :2], pages, table, new, cached, k=4)
    with pytest.raises(Error, match="q is float16"):
        index_topk(np.float16(q), weights, pages, table, new, cached, k=4)
    with pytest.raises(Error, match=r"context_lens \[B\]"):
        index_topk(q, weights, pages, table, new, np.int32([1, 2]), k=4)
    with pytest.raises(Error, match="k must be positive"):
        index_topk(q, weights, pages, table, new, cached, k=0)
