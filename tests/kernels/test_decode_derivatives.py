"""Reverse mode through decode attention, whose portable loop has no static length."""

import jax
import jax.numpy as jnp
import numpy as np

from dsv2_kernels import mla_decode
from dsv2_kernels.mla_decode.reference import Signature, examples, reference


def test_gradients_and_hessian_products_are_the_formulas():
    """Over several blocks of scattered pages, with an empty sequence and NaN in the rows that were never written."""
    signature = Signature("float32", heads=2, latent=4, rope=2, page_size=16, scale=0.5)
    q, pages, table, lengths = examples(signature)[1]
    direction = np.random.default_rng(0).standard_normal(q.shape, np.float32), np.cos(np.nan_to_num(pages))

    def derivatives(attend):
        gradients, pull = jax.vjp(jax.grad(lambda both: jnp.sin(attend(*both, table, lengths)).sum()), (q, pages))
        return *gradients, *pull(direction)[0]

    got = jax.jit(lambda: derivatives(lambda *arrays: mla_decode(*arrays, scale=0.5, latent=4)))()
    want = jax.jit(lambda: derivatives(lambda *arrays: reference(signature, *arrays)))()
    for ours, right in zip(got, want, strict=True):
        assert np.isfinite(right).all() and right.any()
        np.testing.assert_allclose(ours, right, rtol=0, atol=1e-4 * np.abs(right).max())
