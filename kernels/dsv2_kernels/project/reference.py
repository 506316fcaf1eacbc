"""What `project` computes, and the small inputs on which its candidates are tried."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsv2_kernels.formulas import matmul, rms_norm
from dsv2_kernels.tokens import FEW, example_tokens


@dataclass(frozen=True)
class Signature:
    dtype: str
    out_dtype: str
    width: int
    weights: int  # How many matrices read the same tokens.
    eps: float | None  # None: no norm.
    gated: bool
    residual: bool
    max_tokens: int | None


def reference(
    signature: Signature,
    x: Float[Array, "tokens width"],
    weights: tuple[Float[Array, "_ width"], ...],
    norm: Float[Array, " width"] | None,
    residual: Float[Array, "tokens _"] | None,
) -> tuple[Float[Array, "tokens _"], ...]:
    x = x.astype(jnp.float32)
    if norm is not None and signature.eps is not None:
        x = rms_norm(x, norm, signature.eps)
    outputs = [matmul(x, weight.astype(jnp.float32)) for weight in weights]
    if signature.gated:
        outputs = [jax.nn.silu(outputs[0]) * outputs[1]]
    if residual is not None:
        outputs = [outputs[0] + residual.astype(jnp.float32)]
    return tuple(output.astype(signature.out_dtype) for output in outputs)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    tokens, width, dtype = example_tokens(signature.max_tokens), signature.width, signature.dtype
    rows = [83 if signature.gated else 83 - 27 * (i % 3) for i in range(signature.weights)]
    x = (rng.normal(0, 1, (tokens, width)) * rng.uniform(0.5, 2, (tokens, 1))).astype(dtype)
    weights = tuple(rng.normal(0, width**-0.5, (n, width)).astype(dtype) for n in rows)
    norm = rng.uniform(0.5, 1.5, width).astype(dtype) if signature.eps is not None else None
    residual = rng.normal(0, 1, (tokens, rows[0])).astype(dtype) if signature.residual else None
    small = (x, weights, norm, residual)
    if signature.eps is not None or signature.max_tokens != FEW:
        return [small]
    # Without a norm, the CUDA kernel takes another path once its tiles of 16 rows outnumber the cores (up to 192).
    # Repeating the rows is quicker than drawing more, and their period is no multiple of a tile.
    tall = tuple(np.resize(weight, (3083, width)) for weight in (weights if signature.gated else weights[:1]))
    residual = rng.normal(0, 1, (tokens, len(tall[0]))).astype(dtype) if signature.residual else None
    return [small, (x, tall + weights[len(tall) :], norm, residual)]
