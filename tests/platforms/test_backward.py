"""An operation's own backward pass serves first derivatives in reverse mode, and the formula serves all the others."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_platforms import (
    Backward,
    Candidate,
    KernelFallbackWarning,
    Operation,
    current_choice,
    use_kernels,
    watch_kernels,
)

X, Y = np.float32([0.5, 1.2, -0.3, 0.1]), np.float32([2, -1, 3, 0.5])


def formula(signature, x, y):
    return jnp.exp(x * y)


def gradients(signature, x, y, saved, cotangent):
    return saved * cotangent * y, saved * cotangent * x if signature == "both" else None


def kernel(target, *arguments, function):
    return function(*arguments)


PULL = Operation(
    "exp_backward",
    gradients,
    lambda _: [(X, Y, np.exp(X * Y), Y)],
    (),
    (Candidate("quick", partial(kernel, function=gradients)), Candidate("xla", partial(kernel, function=gradients))),
    is_backward=True,
)
EXP = Operation(
    "exp",
    formula,
    lambda _: [(X, Y)],
    (),
    (Candidate("xla", partial(kernel, function=formula)),),
    backward=Backward(
        forward=lambda signature, *arrays: (EXP(signature, *arrays),) * 2,
        pull=lambda _, arrays, saved, cotangent, wanted: PULL("both" if wanted[1] else "x", *arrays, saved, cotangent),
    ),
)


def total(exp, x, y):
    return jnp.sin(exp(None, x, y)).sum()


def sharded(function):
    """With an argument that every device holds whole, whose gradient has to be summed."""
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")

    def local(x, y):
        return jax.lax.psum(function(x, y), "x")

    return lambda x, y: jax.shard_map(local, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P())(x, y[:2])


def reverse(function):
    return jax.jacrev(function, (0, 1))


def forward(function):
    return jax.jacfwd(function, (0, 1))


def assert_as_the_formula(derive):
    with watch_kernels() as served:
        got = derive(partial(total, EXP))(X, Y)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6), got, derive(partial(total, formula))(X, Y))
    return {(each.signature, each.candidate) for each in served if each.operation == PULL.name}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        sharded,
        lambda f: lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, -x]), y).sum(),
        lambda f: lambda x, y: jax.lax.scan(lambda sum, row: (sum + f(row, y), None), 0.0, jnp.stack([x, -x]))[0],
    ],
    ids=["eager", "jit", "remat", "shard_map", "vmap", "scan"],
)
def test_the_backward_pass_gives_gradients_and_only_those_that_are_wanted(wrap):
    assert assert_as_the_formula(lambda f: jax.grad(wrap(f), (0, 1))) == {("both", "quick")}
    assert assert_as_the_formula(lambda f: jax.grad(wrap(f), 0)) == {("x", "quick")}


@pytest.mark.parametrize(
    "derive",
    [
        forward,
        lambda f: forward(reverse(f)),
        lambda f: reverse(forward(f)),
        lambda f: reverse(reverse(jax.checkpoint(f))),
        lambda f: reverse(reverse(reverse(f))),
    ],
)
def test_other_derivatives_are_the_formulas(derive):
    assert_as_the_formula(lambda f: jax.jit(derive(f)))


def test_the_choices_of_the_call_hold_in_a_later_backward_pass():
    with use_kernels("exp_backward=xla"), watch_kernels() as served:
        _, pull = jax.vjp(partial(total, EXP), X, Y)
    pull(1.0)
    assert [each.candidate for each in served if each.operation == PULL.name] == ["xla"]


def test_a_wrong_backward_kernel_never_serves():
    wrong = replace(
        PULL.portable, name="wrong", run=lambda _, signature, x, y, *rest: gradients(signature, y, x, *rest)
    )
    with use_kernels(candidates={PULL.name: wrong}), pytest.warns(KernelFallbackWarning, match="wrong_result"):
        assert assert_as_the_formula(reverse) == {("both", "quick")}


@pytest.mark.parametrize(
    ("rules", "ruling"),
    [
        ("quick", (None, set())),
        ("-xla", (None, set())),
        ("xla", ("xla", set())),
        ("-quick", (None, {"quick"})),
        ("exp_backward=quick", ("quick", set())),
        ("exp_backward=-xla", (None, {"xla"})),
    ],
)
def test_only_a_rule_that_names_a_backward_pass_takes_its_portable_candidate_away(rules, ruling):
    with use_kernels(rules):
        assert current_choice().ruling(PULL) == ruling
