"""`mla_absorb` and `value_up`, which only together make attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import mla_absorb, value_up
from dsv2_platforms import Error
from tests.kernels.float64 import assert_close, drawing, rms_norm, rope, serve_with_cuda, wide


def check(dtype, tokens, heads, nope, turning, latent, value):
    draw, rng = drawing(dtype), np.random.default_rng(1)
    q, kv, o = draw(tokens, heads, nope + turning), draw(tokens, latent + turning), draw(tokens, heads, latent)
    norm, kv_b = draw(latent, mean=1, scale=0.3), draw(heads * (nope + value), latent, scale=0.1)
    angles, pages = rng.uniform(0, 7, (tokens, turning // 2)), draw(tokens + 1, 3, latent + turning)
    slots = rng.permutation(3 * len(pages))[:tokens].astype(np.int32)
    slots[1::5], slots[3::5] = -1, 3 * len(pages)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    absorbed, written = jax.jit(mla_absorb)(q, kv, norm, kv_b, cos, sin, pages, slots)

    keys_up, values_up = np.split(wide(kv_b).reshape(heads, -1, latent), [nope], axis=1)
    want = [np.einsum("thn,hnc->thc", wide(q[..., :nope]), keys_up), rope(q[..., nope:], angles[:, None])]
    assert_close(absorbed, np.concatenate(want, -1), dtype)
    assert_close(
        jax.jit(partial(value_up, value_dim=value))(o, kv_b), np.einsum("thc,hvc->thv", wide(o), values_up), dtype
    )

    rows = np.concatenate([rms_norm(kv[:, :latent], norm, 1e-6), rope(kv[:, latent:], angles)], -1)
    before, after = (wide(array).reshape(-1, latent + turning) for array in (pages, written))
    inside = (slots >= 0) & (slots < len(before))
    assert_close(after[slots[inside]], rows[inside], dtype)
    np.testing.assert_array_equal(np.delete(after, slots[inside], 0), np.delete(before, slots[inside], 0))


@pytest.mark.parametrize(("dtype", "nope"), [("float32", 5), ("bfloat16", 5), ("float32", 0)])
def test_formulas(dtype, nope):
    check(dtype, tokens=6, heads=3, nope=nope, turning=4, latent=10, value=7)


def test_refusals():
    q, kv, norm, kv_b, cos = map(jnp.ones, ((2, 3, 9), (2, 14), 10, (36, 10), (2, 2)))
    pages, slots = jnp.ones((1, 4, 14)), jnp.arange(2)
    with pytest.raises(Error, match="pages has shape"):
        mla_absorb(q, kv, norm, kv_b, cos, cos, pages[..., 1:], slots)
    with pytest.raises(Error, match="cache holds bfloat16"):
        mla_absorb(q, kv, norm, kv_b, cos, cos, pages.astype(jnp.bfloat16), slots)
    with pytest.raises(Error, match="kv_b"):
        mla_absorb(q, kv, norm, kv_b[1:], cos, cos, pages, slots)
    with pytest.raises(Error, match="value_dim 13"):
        value_up(jnp.ones((2, 3, 10)), kv_b, value_dim=13)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 128, 64, 512, 128),
        (8, 20, 192, 64, 512, 256),
        (70, 2, 128, 64, 512, 128),
        (9, 9, 0, 192, 192, 64),
        (5, 1, 64, 128, 768, 16),
        (2, 3, 256, 64, 64, 48),
    ],
)
def test_cuda(monkeypatch, sizes):
    serve_with_cuda(monkeypatch, "mla_absorb")
    serve_with_cuda(monkeypatch, "value_up")
    check("bfloat16", *sizes)


@pytest.mark.gpu
def test_cuda_writes_past_two_to_the_31_elements(monkeypatch):
    serve_with_cuda(monkeypatch, "mla_absorb")
    draw, count = drawing("bfloat16"), 2**31 // (64 * 576) + 2
    kv, turns, slots = draw(1, 576).repeat(2, 0), np.ones((2, 32), np.float32), np.array([0, count * 64 - 1], np.int32)
    arrays = draw(2, 1, 192), kv, draw(512), draw(256, 512), turns, turns
    _, pages = jax.jit(mla_absorb, donate_argnums=6)(*arrays, jnp.zeros((count, 64, 576), jnp.bfloat16), slots)
    assert wide(pages[0, 0]).all()
    np.testing.assert_array_equal(wide(pages[-1, -1]), wide(pages[0, 0]))
