"""What `project` computes, and the small inputs on which its candidates are tried."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from dsv2_kernels.formulas import matmul, rms_norm
from dsv2_kernels.quantised import Formats, Weight, random_weight, unpacked
from dsv2_kernels.tokens import example_tokens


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
    formats: Formats = None


def reference(
    signature: Signature,
    x: Float[Array, "tokens width"],
    weights: tuple[Weight, ...],
    norm: Float[Array, " width"] | None,
    residual: Float[Array, "tokens _"] | None,
) -> tuple[Float[Array, "tokens _"], ...]:
    x = x.astype(jnp.float32)
    if norm is not None and signature.eps is not None:
        x = rms_norm(x, norm, signature.eps)
    outputs = [matmul(x, unpacked(weight.astype(jnp.float32))) for weight in weights]
    if signature.gated:
        outputs = [jax.nn.silu(outputs[0]) * outputs[1]]
    if residual is not None:
        outputs = [outputs[0] + residual.astype(jnp.float32)]
    return tuple(output.astype(signature.out_dtype) for output in outputs)


def example(signature: Signature, tokens: int, most_rows: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    width, dtype = signature.width, signature.dtype
    formats = signature.formats or (None,) * signature.weights
    block = math.lcm(*(format.rows for format in formats if format))  # A quantised weight has whole blocks.
    fewer = 0 if signature.gated else most_rows // 3
    rows = [math.ceil((most_rows - fewer * (i % 3)) / block) * block for i in range(len(formats))]
    x = (rng.normal(0, 1, (tokens, width)) * rng.uniform(0.5, 2, (tokens, 1))).astype(dtype)
    weights = tuple(
        random_weight(rng, (n, width), format, dtype)
        if format
        else rng.normal(0, width**-0.5, (n, width)).astype(dtype)
        for n, format in zip(rows, formats, strict=True)
    )
    norm = rng.uniform(0.5, 1.5, width).astype(dtype) if signature.eps is not None else None
    residual = rng.normal(0, 1, (tokens, rows[0])).astype(dtype) if signature.residual else None
    return x, weights, norm, residual


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    tokens = example_tokens(signature.max_tokens)
    return [example(signature, min(tokens, signature.max_tokens - 3) if signature.max_tokens else tokens, 83)]
