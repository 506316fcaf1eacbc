"""Small formulas in plain `jax.numpy` that the model and several operations share."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


def _einsum(subscripts: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    # By default a GPU or TPU shortens float32 operands.
    precision = jax.lax.Precision.HIGHEST if jnp.result_type(a, b) == jnp.float32 else None
    product = jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)
    return product.astype(a.dtype if dtype is None else dtype)


def _cuda_einsum(subscripts: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    # cuBLAS sums in float32 either way. Asked for 16 bits, it writes half the bytes and can add a residual itself.
    if a.dtype == b.dtype == (a.dtype if dtype is None else dtype) and a.dtype.itemsize == 2:
        return jnp.einsum(subscripts, a, b)
    return _einsum(subscripts, a, b, dtype)


def contract(subscripts: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """An einsum with float32 accumulation, for small operands. The result has a's dtype unless one is given."""
    result = a.dtype if dtype is None else dtype
    # XLA's CPU backend compiles some batched bf16 products that it then cannot run.
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: _einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32), result),
        cuda=lambda a, b: _cuda_einsum(subscripts, a, b, result),
        default=lambda a, b: _einsum(subscripts, a, b, result),
    )


def matmul(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"], dtype: DTypeLike | None = None
) -> Float[Array, "... outputs"]:
    """A linear layer whose weight lies as in checkpoints. The result has x's dtype unless one is given."""
    if x.dtype == weight.dtype == jnp.bfloat16 and dtype is not None and jnp.dtype(dtype) == jnp.float32:
        return _unrounded_matmul(x, weight)
    return _matmul(x, weight, dtype)


@jax.custom_jvp
def _unrounded_matmul(x: Array, weight: Array) -> Array:
    return _matmul(x, weight, jnp.float32)


@partial(_unrounded_matmul.defjvp, symbolic_zeros=True)
def _rounded_slope(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """A float32 cotangent would widen the weight, and make the backward pass's products float32 ones.

    So it is rounded first, like any other activation's. In float16 it could underflow, and is left alone.
    """
    (x, weight), (d_x, d_weight) = primals, tangents
    moving = [pair for pair in ((d_x, weight), (x, d_weight)) if not any(isinstance(a, SymbolicZero) for a in pair)]
    return _unrounded_matmul(x, weight), reduce(jnp.add, (_matmul(*pair) for pair in moving)).astype(jnp.float32)


def _matmul(x: Array, weight: Array, dtype: DTypeLike | None = None) -> Array:
    def product(x: Array) -> Array:
        return _einsum("...i,oi->...o", x, weight, dtype)

    def product_of_two(x: Array) -> Array:
        rows = jax.lax.optimization_barrier(jnp.concatenate([x, x]))
        return jax.lax.optimization_barrier(product(rows))[:1]

    if x.dtype.itemsize != 2:
        return product(x)
    # For a single bf16 row XLA's CPU backend copies the whole weight to float32; for two rows it does not.
    on_cpu = product_of_two if x.dtype == jnp.bfloat16 and x.shape == (1, weight.shape[1]) else product
    return jax.lax.platform_dependent(
        x, cpu=on_cpu, cuda=lambda x: _cuda_einsum("...i,oi->...o", x, weight, dtype), default=product
    )


def rms_norm(x: Float[Array, "... width"], weight: Float[Array, " width"], eps: float) -> Float[Array, "... width"]:
    """Computed in float32 and rounded once."""
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


def rope(
    x: Float[Array, "tokens ... width"], cos: Float[Array, "tokens pairs"], sin: Float[Array, "tokens pairs"]
) -> Float[Array, "tokens ... width"]:
    """Rotates each pair (2i, 2i + 1) by its token's angle i, and leaves it where it was."""
    shape = (x.shape[0], *(1,) * (x.ndim - 2), cos.shape[-1])
    cos, sin = cos.reshape(shape), sin.reshape(shape)
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    even, odd = pairs[..., 0], pairs[..., 1]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1).reshape(x.shape).astype(x.dtype)


def write_rows(
    pages: Float[Array, "pages page_size width"], slots: Int[Array, " tokens"], rows: Float[Array, "tokens width"]
) -> Float[Array, "pages page_size width"]:
    """Puts each row in its own slot, page * page_size + row. A slot outside the cache, such as -1, is not written."""
    # Unless every index is promised to be distinct, a GPU writes each element with an atomic operation.
    page, row = jnp.divmod(jnp.where(slots < 0, -1 - jnp.arange(len(slots)), slots), pages.shape[1])
    return pages.at[page, row].set(
        rows.astype(pages.dtype), mode="drop", wrap_negative_indices=False, unique_indices=True
    )
