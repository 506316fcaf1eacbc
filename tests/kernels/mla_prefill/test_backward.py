"""Attention's gradients: the bits and tiles that Hopper's kernels walk, and the calls that have no log-sum-exp."""

from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_prefill, pack_mask
from dsv2_kernels.mla_prefill import OPERATION, backward, xla
from dsv2_kernels.mla_prefill.backward.mosaic_gpu.visibility import visibility
from dsv2_kernels.mla_prefill.backward.reference import example
from dsv2_kernels.mla_prefill.spans import locate_rows
from dsv2_platforms import Candidate, Error, assume_device, use_kernels, watch_kernels
from tests.kernels.mla_prefill.formula import make_spans, random_indices, random_inputs, random_spans
from tests.recorded import DEVICES


@jax.jit(static_argnums=(2, 3))
def seen_by(spans, indices, tokens, keys):
    first = np.zeros(len(spans.key_lens), np.int32)
    mask = None if indices is None else pack_mask(indices, spans, first, queries=tokens, keys=keys)
    return visibility(locate_rows(spans, tokens), mask, keys)


@pytest.mark.parametrize("masked", [False, True])
def test_bits_and_walks_are_those_of_the_spans_and_the_mask(masked):
    rng, tokens, keys = np.random.default_rng(0), 384, 512
    for spans in (make_spans([384, 0, 0]), *(random_spans(rng, 3, tokens, keys) for _ in range(20))):
        allowed, sees = random_indices(rng, tokens, keys, 200) if masked else None, np.zeros((keys, tokens), bool)
        for query_start, query_len, key_start, key_len, offset in zip(*spans, strict=True):
            for row in range(query_start, query_start + query_len):
                own = np.arange(min(key_len, row - query_start + offset + 1))
                sees[key_start + (np.intersect1d(own, allowed[row]) if masked else own), row] = True

        got = jax.device_get(seen_by(spans, allowed, tokens, keys))
        np.testing.assert_array_equal((got.bits[:, None] >> np.arange(32)[:, None] & 1).reshape(sees.shape), sees)
        tiles = sees.reshape(4, 128, 3, 128)
        np.testing.assert_array_equal(got.is_edge, ~tiles.all((1, 3)))
        for walks, used in ((got.of_keys, tiles.any((1, 3))), (got.of_queries, tiles.any((1, 3)).T)):
            listed = [sorted(row[:count]) for count, row in zip(*walks, strict=True)]
            assert listed == [list(np.flatnonzero(row)) for row in used]


@pytest.mark.parametrize("rules", ["mla_prefill=only_lone", "-xla", ""])
def test_a_chosen_kernel_that_gives_no_log_sum_exp_still_serves_under_grad(rules):
    only_lone = Candidate("only_lone", xla.run, accepts=lambda signature: None if signature.lone else "as cuDNN")
    arrays, spans = random_inputs(np.random.default_rng(0), 9, 9), make_spans([9])

    def gradients(lone):
        return jax.grad(lambda arrays: jnp.sin(mla_prefill(*arrays, spans, scale=0.3, lone=lone)[0]).sum())(arrays)

    with use_kernels(rules, candidates={OPERATION.name: only_lone}), watch_kernels() as served:
        got = gradients(lone=True)
    assert "only_lone" in {each.candidate for each in served}
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), got, gradients(lone=False))


@pytest.mark.parametrize("shape", [(1, 32, 2), (1, 40, 1)])
def test_a_mask_that_is_too_small_for_known_spans_is_refused(shape):
    arrays = random_inputs(np.random.default_rng(0), 40, 40)
    with pytest.raises(Error, match="need 40 queries and 40 keys"):
        mla_prefill(*arrays, make_spans([40]), scale=1.0, mask=np.full(shape, -1, np.int32))


def test_the_comparison_sees_a_fault_in_a_large_row_and_in_a_small_one():
    signature = backward.Signature("bfloat16", 16, 16, 0.25)
    arrays = example(signature, np.random.default_rng(0), (200, 200, 1), [200], [0], [200], [0])
    want = jax.device_get(backward.OPERATION.reference(signature, *arrays))
    assert backward.OPERATION.compare(signature, arrays, want, want) is None
    for row in (1, 199):
        d_q = want[0].copy()
        d_q[row] *= 1.25
        assert "differs" in backward.OPERATION.compare(signature, arrays, (d_q, *want[1:]), want)


@pytest.mark.interpret
@pytest.mark.xfail(
    jax.__version_info__ < (0, 12, 1), reason="this JAX cannot interpret wgmma from registers", run=False
)
def test_a_small_workspace_takes_a_head_and_a_part_of_the_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(import_module(f"{backward.__name__}.mosaic_gpu.launch"), "WORKSPACE", 1)
    signature = backward.Signature("bfloat16", 64, 64, 0.125)
    arrays = example(signature, np.random.default_rng(0), (150, 100, 2), [150], [0], [100], [0])
    with assume_device(DEVICES["H100"], interpret=True), use_kernels("mla_prefill_backward=mosaic_gpu"):
        got = jax.jit(partial(backward.OPERATION, signature))(*arrays)
    assert backward.OPERATION.compare(signature, arrays, got, backward.OPERATION.reference(signature, *arrays)) is None
