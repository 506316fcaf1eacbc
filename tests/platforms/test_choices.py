"""Forcing, forbidding and adding candidates."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv2_platforms import (
    Candidate,
    Error,
    KernelUnavailable,
    Operation,
    Requires,
    Status,
    assume_device,
    set_kernels,
    use_kernels,
)
from tests.platforms import toy
from tests.platforms.toy import X
from tests.recorded import DEVICES


def tagged(target, signature, x):
    """Right on the probe's example, and recognisable on X."""
    return 2 * x + 100 * (x.shape == X.shape)


@pytest.fixture
def operation():
    return toy.declare(Candidate("tpu_only", toy.portable, Requires(platforms=("tpu",))), Candidate("tagged", tagged))


def test_a_choice_takes_effect_on_a_compiled_function(operation, signature):
    function = jax.jit(partial(operation, signature))
    assert function(X)[0] == 102
    for rules in ("twice=xla", "xla", "twice=-tagged", " -tagged , "):
        with use_kernels(rules):
            assert function(X)[0] == 2
            with use_kernels("twice=tagged"):
                assert function(X)[0] == 102
    try:
        set_kernels("xla")
        assert function(X)[0] == 2
    finally:
        set_kernels()
    assert function(X)[0] == 102


def test_the_variable_is_beneath_the_context(operation, signature, monkeypatch):
    monkeypatch.setenv("DSV2_KERNELS", "-tagged")
    assert operation(signature, X)[0] == 2
    assert "forbidden" in operation.select(signature).verdicts["tagged"].reason
    with use_kernels("tagged"):
        assert operation(signature, X)[0] == 102
    monkeypatch.setenv("DSV2_KERNELS", "twice=taged")
    with pytest.raises(Error, match="DSV2_KERNELS: there is no candidate 'taged'"):
        operation(signature, X)


def test_a_forced_candidate_never_falls_back(operation, signature):
    with use_kernels("twice=tpu_only"), pytest.raises(KernelUnavailable, match=r"tpu_only is forced.*needs tpu"):
        operation(signature, X)
    assert signature.probes() == []
    with use_kernels("-tagged,-xla"), pytest.raises(KernelUnavailable, match="xla: unsupported: forbidden"):
        operation(signature, X)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("twise=xla", "no operation 'twise'.*twice"),
        ("twice=cuda", "no candidate 'cuda' for twice. The candidates are tagged, tpu_only, xla"),
        ("-nonesuch", "no candidate 'nonesuch' for any operation"),
        ("twice=", "none of NAME"),
        ("twice=xla=tagged", "none of NAME"),
        ({"twice": "xla"}, "expected text"),
    ],
)
def test_a_misspelt_choice_is_refused(operation, rules, message):
    with pytest.raises(Error, match=message), use_kernels(rules):
        pass


def test_a_users_candidate_gets_the_same_gate(signature):
    operation = toy.declare()
    function = jax.jit(partial(operation, signature))
    assert function(X)[0] == 2
    with use_kernels(candidates={"twice": Candidate("mine", lambda *arguments: tagged(*arguments))}):
        assert function(X)[0] == 102
    with use_kernels("mine", candidates={"twice": Candidate("mine", lambda target, signature, x: 2.01 * x)}):
        assert operation.select(signature).verdicts["mine"].status is Status.WRONG_RESULT
        with pytest.raises(KernelUnavailable, match="wrong_result"):
            function(X)
    np.testing.assert_array_equal(function(X), 2 * X)
    with pytest.raises(Error, match="none of xla"), use_kernels(candidates={"twice": Candidate("xla", tagged)}):
        pass


def test_an_operation_needs_distinct_names_and_a_portable_last_candidate():
    with pytest.raises(Error, match="distinct"):
        toy.declare(Candidate("xla", tagged))
    with pytest.raises(Error, match="portable"):
        Operation("twice", toy.reference, toy.examples, (), (toy.NATIVE,))


@given(st.lists(st.tuples(st.sampled_from(["", "-"]), st.sampled_from(["a", "b", "xla"])), max_size=6))
def test_the_last_word_on_a_candidate_holds(rules):
    operation = toy.declare(Candidate("a", toy.portable), Candidate("b", toy.portable))
    last_word = {name: sign for sign, name in rules}
    last_forced = next((name for sign, name in reversed(rules) if not sign), None)
    allowed = [name for name in ("a", "b", "xla") if last_word.get(name) != "-"]
    with assume_device(DEVICES["T4"]), use_kernels(",".join(f"twice={sign}{name}" for sign, name in rules)):
        assert operation.select(None).selected == (last_forced if last_forced in allowed else next(iter(allowed), None))
