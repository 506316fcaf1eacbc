"""`mla_decode` and `sparse_mla` against their formula in float64, on whatever device is here."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv2_kernels import mla_decode, sparse_mla
from dsv2_platforms import Error

HEADS, LATENT, WIDTH, PAGE_SIZE, SCALE = 3, 10, 16, 5, 0.4
decode = jax.jit(partial(mla_decode, scale=SCALE, latent=LATENT))
sparse = jax.jit(partial(sparse_mla, scale=SCALE, latent=LATENT))


def formula(q, pages, slots, scale=SCALE, latent=LATENT):
    """`slots` holds a sequence of cache rows for each query."""
    out = np.zeros((*q.shape[:2], latent))
    for token, chosen in enumerate(slots):
        chosen = np.asarray(chosen, int)
        rows = pages.reshape(-1, pages.shape[-1])[chosen[chosen >= 0]].astype(np.float64)
        if len(rows):
            scores = scale * q[token].astype(np.float64) @ rows.T
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[token] = weights / weights.sum(-1, keepdims=True) @ rows[:, :latent]
    return out


def paged(rng, lengths, table_width, page_size=PAGE_SIZE, width=WIDTH):
    """A cache that is NaN wherever no sequence has written, its page table, and each sequence's slots."""
    counts = -(-np.array(lengths) // page_size)
    pages = np.full((max(counts.sum() + 1, 2 * table_width), page_size, width), np.nan, np.float32)
    table = rng.integers(len(pages), size=(len(lengths), table_width), dtype=np.int32)
    table[np.arange(table_width) < counts[:, None]] = rng.permutation(len(pages))[: counts.sum()]
    slots = [
        (ids[:, None] * page_size + np.arange(page_size)).ravel()[:n] for ids, n in zip(table, lengths, strict=True)
    ]
    pages.reshape(-1, width)[np.concatenate(slots)] = rng.standard_normal((sum(lengths), width), np.float32)
    return pages, table, slots


def padded(slots, k):
    return np.array([np.pad(row, (0, k - len(row)), constant_values=-1) for row in slots], np.int32)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 200), min_size=3, max_size=3), st.integers(0, 2**32))
def test_decode_follows_the_formula_and_ignores_unwritten_rows(lengths, seed):
    rng = np.random.default_rng(seed)
    q = rng.standard_normal((3, HEADS, WIDTH), np.float32)
    pages, table, slots = paged(rng, lengths, table_width=61)
    np.testing.assert_allclose(decode(q, pages, table, np.int32(lengths)), formula(q, pages, slots), atol=1e-5)


@settings(max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 40), min_size=3, max_size=3), st.integers(0, 2**32))
def test_sparse_follows_the_formula_wherever_the_unused_slots_stand(counts, seed):
    rng = np.random.default_rng(seed)
    q = rng.standard_normal((3, HEADS, WIDTH), np.float32)
    pages, _, slots = paged(rng, counts, table_width=13)
    got = sparse(q, pages, rng.permuted(padded(slots, 40), axis=1))
    np.testing.assert_allclose(got, formula(q, pages, slots), atol=1e-5)


def test_scores_far_from_zero_neither_overflow_nor_vanish():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, HEADS, WIDTH), np.float32)
    pages, table, slots = paged(rng, [200, 7, 90], table_width=61)
    pages[..., -1], q[..., -1] = 1, np.array([[600], [-600], [0]])
    got = decode(q, pages, table, np.int32([200, 7, 90]))
    np.testing.assert_allclose(got, formula(q, pages, slots), atol=2e-4)  # A score of 240 has an error of 2e-5.


def test_sparse_gradient_matches_differences_of_the_formula():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((3, HEADS, WIDTH), np.float32)
    pages, _, slots = paged(rng, [9, 0, 4], table_width=4)
    slots[2][0] = slots[0][0]  # Two queries share a row.
    weights = rng.standard_normal((3, HEADS, LATENT))
    grads = jax.grad(lambda q, pages: (sparse(q, pages, padded(slots, 12)) * weights).sum(), (0, 1))(q, pages)

    for dq, dpages in [(rng.standard_normal(q.shape), 0.0), (0.0, rng.standard_normal(pages.shape))]:
        up, down = ((formula(q + h * dq, pages + h * dpages, slots) * weights).sum() for h in (1e-6, -1e-6))
        slope = (np.asarray(grads[0]) * dq).sum() + (np.asarray(grads[1]) * dpages).sum()
        assert slope == pytest.approx((up - down) / 2e-6, rel=1e-4)


def workspace(function, *shapes):
    kinds = (jnp.float32, jnp.float32, jnp.int32, jnp.int32)
    compiled = function.lower(*map(jax.ShapeDtypeStruct, shapes, kinds)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_decode_workspace_does_not_grow_with_the_page_table():
    narrow, wide = (workspace(decode, (4, HEADS, WIDTH), (99, PAGE_SIZE, WIDTH), (4, n), (4,)) for n in (500, 50_000))
    assert wide <= 1.1 * narrow


def test_sparse_never_holds_every_query_s_rows():
    tokens, k = 4096, 2048
    needed = workspace(sparse, (tokens, HEADS, WIDTH), (99, PAGE_SIZE, WIDTH), (tokens, k))
    assert needed < tokens * k * WIDTH * 4 / 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"q": np.zeros((2, HEADS, WIDTH + 1), np.float32)}, "width"),
        ({"q": np.zeros((2, HEADS, WIDTH), np.float16)}, "float16"),
        ({"latent": WIDTH + 1}, "latent is 17"),
        ({"lengths": np.zeros(3, np.int32)}, "2 lengths"),
    ],
)
def test_arrays_that_do_not_belong_together_are_refused(change, cause):
    arguments = {
        "q": np.zeros((2, HEADS, WIDTH), np.float32),
        "pages": np.zeros((4, PAGE_SIZE, WIDTH), np.float32),
        "page_table": np.zeros((2, 2), np.int32),
        "lengths": np.zeros(2, np.int32),
        "latent": LATENT,
    }
    with pytest.raises(Error, match=cause):
        mla_decode(**arguments | change, scale=SCALE)


def test_no_queries_and_no_slots():
    pages = np.ones((4, PAGE_SIZE, WIDTH), np.float32)
    q = np.ones((2, HEADS, WIDTH), np.float32)
    assert decode(q[:0], pages, np.zeros((0, 2), np.int32), np.zeros(0, np.int32)).shape == (0, HEADS, LATENT)
    np.testing.assert_array_equal(sparse(q, pages, np.zeros((2, 0), np.int32)), np.zeros((2, HEADS, LATENT)))
