"""The portable candidates that bring their own backward pass, in every order of differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import Spans, experts, mla_prefill
from dsv2_kernels.formulas import matmul
from dsv2_kernels.mla_prefill.reference import Signature, reference
from dsv2_platforms.reversible import with_backward


def power(x, y, count):
    """x to the `count`, times y, by a loop that JAX cannot reverse."""
    return {"value": jax.lax.fori_loop(0, count, lambda _, product: product * x, y)}


def power_backward(arguments, cotangents):
    x, y, count = arguments
    return (
        count * power(x, y * cotangents["value"], count - 1)["value"],
        power(x, cotangents["value"], count)["value"],
        None,
    )


def test_a_loop_of_unknown_length_gets_every_derivative():
    x, y = np.float32([0.5, 1.2]), np.float32([2, -1])

    def ours(x, y):
        return with_backward(power, power_backward)(x, y, jnp.int32(4))["value"]

    forward, reverse = (lambda f, way=way: way(f, (0, 1)) for way in (jax.jacfwd, jax.jacrev))
    for derive in (forward, reverse, lambda f: reverse(forward(f)), lambda f: forward(reverse(reverse(f)))):
        got, want = (jax.jit(derive(function))(x, y) for function in (ours, lambda x, y: x**4 * y))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, want)


def attention_problem(rng):
    """With a sequence that sees no key, and padding."""
    spans = Spans(*np.int32([[0, 5], [5, 2], [0, 5], [5, 0], [0, 0]]))
    signature = Signature("float32", 4, 4, 0.5)

    def total(out, lse):
        return jnp.sin(out).sum() + (jnp.where(jnp.isfinite(lse), lse, 0) ** 2).sum()

    return (
        lambda arrays: total(*mla_prefill(*arrays, spans, scale=0.5)),
        lambda arrays: total(*reference(signature, *arrays, spans, None)),
        list(rng.standard_normal((3, 9, 2, 4), np.float32)),
    )


def experts_problem(rng):
    ids = rng.integers(-1, 3, (5, 2))

    def formula(x, shares, gate, up, down):
        active = jax.nn.silu(jnp.einsum("th,ewh->tew", x, gate)) * jnp.einsum("th,ewh->tew", x, up)
        return jnp.einsum("tk,tke,tew,ehw->th", shares, jax.nn.one_hot(ids, 3), active, down)

    shapes = (5, 4), (5, 2), (3, 6, 4), (3, 6, 4), (3, 4, 6)
    return (
        lambda arrays: jnp.sin(experts(arrays[0], ids, *arrays[1:])).sum(),
        lambda arrays: jnp.sin(formula(*arrays)).sum(),
        [rng.standard_normal(shape, np.float32) / 2 for shape in shapes],
    )


@pytest.mark.slow
@pytest.mark.parametrize("problem", [attention_problem, experts_problem])
def test_hessian_products_are_the_formulas(problem):
    ours, formula, arrays = problem(np.random.default_rng(0))
    direction = problem(np.random.default_rng(1))[2]

    want = jax.jit(lambda arrays: jax.jvp(jax.grad(formula), (arrays,), (direction,))[1])(arrays)
    product = jax.jit(lambda arrays: jax.vjp(jax.grad(ours), arrays)[1](direction)[0])(arrays)
    for got, right in zip(product, want, strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=1e-4 * np.abs(right).max())


def test_the_backward_pass_of_float32_logits_multiplies_in_bfloat16():
    x, weight = (np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16) for shape in ((3, 8), (5, 8)))
    _, pull = jax.vjp(lambda x, weight: matmul(x, weight, jnp.float32), x, weight)
    cotangent = np.random.default_rng(1).standard_normal((3, 5), np.float32)
    rounded = cotangent.astype(jnp.bfloat16).astype(np.float64)
    want = rounded @ weight.astype(np.float64), rounded.T @ x.astype(np.float64)
    for got, right in zip(pull(cotangent), want, strict=True):
        np.testing.assert_array_equal(got, right.astype(jnp.bfloat16))


def test_the_shared_mlp_may_be_a_list():
    rng = np.random.default_rng(0)
    x, *stacks = (rng.standard_normal(shape, np.float32) for shape in ((5, 4), (3, 6, 4), (3, 6, 4), (3, 4, 6)))
    ids, shared = rng.integers(0, 3, (5, 2)), [stack[0] for stack in stacks]
    gradient = jax.grad(lambda shared: experts(x, ids, np.ones((5, 2)), *stacks, shared=shared).sum())
    jax.tree.map(np.testing.assert_array_equal, gradient(shared), list(gradient(tuple(shared))))
