"""What the gate's small examples cannot show of the backward kernels: ragged batches, real sizes, and repeatability."""

from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import experts, mla_prefill, pack_mask
from dsv2_kernels.experts.backward import OPERATION as EXPERTS
from dsv2_kernels.mla_prefill.backward import OPERATION as ATTENTION
from dsv2_kernels.mla_prefill.backward.mosaic_gpu import MOSAIC_GPU
from dsv2_platforms import compare_by_dtype, use_kernels
from tests.kernels.mla_prefill.formula import random_indices, random_inputs, random_spans
from tests.lanes import fitting

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", [each.name for each in fitting([MOSAIC_GPU])])]


def assert_matches_the_portable_pass_and_repeats(operation, kernel, gradients, *arrays):
    def run(name):
        with use_kernels(f"{operation.name}={name}"):
            return tuple(jax.device_get(gradients(*arrays)))

    got, again, want = run(kernel), run(kernel), run("xla")
    assert (operation.compare or compare_by_dtype)(operation.signatures[0], arrays, got, want) is None
    assert [each.tobytes() for each in got] == [each.tobytes() for each in again]


@pytest.mark.parametrize(("masked", "workspace"), [(False, 2**25), (True, 2**22)])
def test_attention_on_ragged_batches(kernel, masked, workspace, monkeypatch):
    """These workspaces take a few of the heads at a time, and a part of the queries."""
    monkeypatch.setattr(import_module("dsv2_kernels.mla_prefill.backward.mosaic_gpu.launch"), "WORKSPACE", workspace)
    rng, batch, tokens, keys = np.random.default_rng(0), 37, 3000, 1500
    arrays = jax.device_put(random_inputs(rng, tokens, keys, 6, 192, 128, jnp.bfloat16))

    @jax.jit
    @jax.grad
    def gradients(arrays, spans, indices):
        mask = pack_mask(indices, spans, np.zeros(batch, np.int32), queries=tokens, keys=keys) if masked else None
        out, lse = mla_prefill(*arrays, spans, scale=0.1147213868, mask=mask)
        return jnp.sin(out.astype(jnp.float32)).sum() + jnp.where(jnp.isfinite(lse), lse, 0).sum()

    for count in (300, 1000):
        spans, indices = random_spans(rng, batch, tokens, keys), random_indices(rng, tokens, keys, count)
        assert_matches_the_portable_pass_and_repeats(ATTENTION, kernel, gradients, arrays, spans, indices)


def test_experts_at_v2_lites_widths(kernel):
    rng, tokens, count, hidden, width = np.random.default_rng(0), 1500, 9, 2048, 1408
    shapes = (tokens, hidden), (count, width, hidden), (count, width, hidden), (count, hidden, width)
    x, *stacks = (jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes))
    weights = rng.uniform(0.05, 0.3, (tokens, 6)).astype(np.float32)

    @jax.jit
    @jax.grad
    def gradients(arrays, ids):
        x, weights, *stacks = arrays
        return jnp.sin(experts(x, ids, weights, *(stack / 45 for stack in stacks)).astype(jnp.float32)).sum()

    for ids in (rng.integers(-1, count, weights.shape), np.full(weights.shape, 4)):
        assert_matches_the_portable_pass_and_repeats(EXPERTS, kernel, gradients, (x, weights, *stacks), ids)
