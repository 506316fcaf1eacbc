"""The CUDA kernels for `experts` with few tokens, at the edges that its examples leave out."""

import jax
import numpy as np
import pytest

from dsv2_kernels import experts
from tests.kernels.float64 import assert_close, drawing, serve_with_cuda, silu, wide

pytestmark = pytest.mark.gpu


def mlp(x, gate, up, down):
    return silu(wide(x) @ wide(gate).T) * (wide(x) @ wide(up).T) @ wide(down).T


@pytest.mark.parametrize(
    ("tokens", "top_k", "count", "hidden", "width", "shared_width"),
    [
        (1, 6, 8, 2048, 352, 704),
        (8, 16, 150, 160, 128, 0),
        (8, 8, 5, 576, 384, 160),
        (2, 1, 1, 32, 1408, 0),
        (1, 1, 2, 64, 32, 96),
    ],
)
def test_cuda(monkeypatch, tokens, top_k, count, hidden, width, shared_width):
    serve_with_cuda(monkeypatch, "experts")
    draw, rng = drawing("bfloat16"), np.random.default_rng(0)

    def matrices(width, *stack):
        return [draw(*stack, *shape, scale=shape[1] ** -0.5) for shape in [(width, hidden)] * 2 + [(hidden, width)]]

    x, routed = draw(tokens, hidden), matrices(width, count)
    shared, residual = (tuple(matrices(shared_width)), draw(tokens, hidden)) if shared_width else (None, None)
    ids, weights = rng.integers(-1, count + 1, (tokens, top_k), np.int32), rng.random((tokens, top_k), np.float32)
    ids[0, 0] = count - 1
    for matrix in routed:
        matrix[np.setdiff1d(np.arange(count), ids)] = np.nan

    want = mlp(x, *shared) + wide(residual) if shared else np.zeros(x.shape)
    for (token, choice), expert in np.ndenumerate(ids):
        if 0 <= expert < count:
            want[token] += weights[token, choice] * mlp(x[token], *(matrix[expert] for matrix in routed))
    first, second = (jax.jit(experts)(x, ids, weights, *routed, shared=shared, residual=residual) for _ in range(2))
    assert_close(first, want, "bfloat16")
    np.testing.assert_array_equal(wide(first), wide(second))
