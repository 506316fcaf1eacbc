"""The Hopper kernel's walk, barriers and arithmetic in Pallas's interpreter, which runs each warpgroup as a thread."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_prefill, pack_mask
from dsv2_platforms import assume_device, mismatch, use_kernels
from tests.kernels.mla_prefill.formula import attention, make_spans, random_indices, random_inputs, random_spans
from tests.recorded import DEVICES


@pytest.mark.interpret
@pytest.mark.xfail(
    jax.__version_info__ < (0, 12, 1), reason="this JAX cannot interpret wgmma from registers", run=False
)
@pytest.mark.parametrize(("widths", "masked"), [((192, 128), False), ((192, 64), True), ((256, 256), True)])
def test_packed_batches_match_the_formula(widths, masked):
    rng = np.random.default_rng(1)
    tokens, keys, scale = 300, 400, 0.1
    arrays = random_inputs(rng, tokens, keys, 1, *widths, jnp.bfloat16)
    attend = jax.jit(partial(mla_prefill, scale=scale))
    after_context = make_spans([0, 270, 1, 0, 20], [0, 5, 0, 0, 377], [0, 390, 9, 0, 20], [0, 120, 8, 0, 0])
    for spans in (after_context, random_spans(rng, 5, tokens, keys)):
        allowed = mask = None
        if masked:
            allowed = random_indices(rng, tokens, keys, 100)
            allowed[(allowed >= 128) & (allowed < 256)] = -1  # Blocks to skip.
            mask = pack_mask(allowed, spans, np.zeros(5, np.int32), queries=tokens, keys=keys)
        with assume_device(DEVICES["H100"], interpret=True), use_kernels("mla_prefill=mosaic_gpu"):
            out, lse = attend(*arrays, spans, mask=mask)
        want_out, want_lse = attention(*arrays, spans, scale, allowed)
        assert mismatch(np.asarray(out, np.float64), want_out, 2**-6) is None
        assert mismatch(np.asarray(lse, np.float64), want_lse, 1e-5) is None
