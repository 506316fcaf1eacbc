"""A call works wherever a jax.numpy function would, and costs the compiled program nothing."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

from dsv2_platforms import (
    Candidate,
    KernelFallbackWarning,
    KernelUnavailable,
    Requires,
    Sm,
    assume_device,
    calls_of,
    describe,
    gate,
    kernels_used,
    watch_kernels,
)
from tests.platforms import toy
from tests.platforms.toy import X
from tests.recorded import DEVICES


def sharded(function):
    mesh = jax.sharding.Mesh(jax.devices()[:7], "x")
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)


def without_jit(function):
    def call(x):
        with jax.disable_jit():
            return function(x)

    return call


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        without_jit,
        jax.checkpoint,
        sharded,
        lambda f: jax.jit(sharded(f)),
        lambda f: lambda x: jax.lax.while_loop(lambda y: y[0] < 2, f, x),
        lambda f: lambda x: jax.vmap(f, in_axes=1)(jnp.stack([-x, x], 1))[1],
        lambda f: lambda x: jax.vjp(f, x)[0],
    ],
    ids=["eager", "jit", "no jit", "remat", "shard_map", "jit of shard_map", "while", "vmap", "vjp"],
)
def test_the_selected_kernel_serves(twice, signature, wrap):
    with watch_kernels() as served:
        np.testing.assert_array_equal(wrap(partial(twice, signature))(X), 2 * X)
    assert [each.candidate for each in served] == ["native"]
    assert "native" in kernels_used()["twice"]


def test_a_custom_call_has_the_portable_candidates_derivatives(twice, signature):
    def energy(x):
        return (twice(signature, x) ** 2).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(energy))(X), 8 * X)
    np.testing.assert_array_equal(jax.hessian(energy)(X), 8 * np.eye(len(X)))


def test_the_program_is_the_kernel_and_nothing_else(twice, signature):
    def operations(function):
        module = jax.jit(function).lower(X).compiler_ir()
        return [each.operation.name for function in module.body for each in function.body.blocks[0]]

    dispatched = operations(partial(twice, signature))
    target = gate.registered_target(gate.Entry(twice, toy.NATIVE, signature, describe()))
    assert dispatched == operations(partial(toy.native, target, signature)) == ["stablehlo.custom_call", "func.return"]


def test_tracing_probes_nothing_and_finds_the_calls(twice, signature):
    inner = jax.jit(partial(twice, signature))

    def layers(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: inner(y), inner(x))

    assert jax.eval_shape(layers, X).shape == X.shape
    assert calls_of(layers, X) == [(twice, signature)]
    assert signature.probes() == []


def test_selecting_while_a_function_is_traced(signature):
    operation = toy.declare(Candidate("mine", lambda target, signature, x: x + x))

    @jax.jit
    def function(x):
        assert operation.select(signature).selected == "mine"
        return operation(signature, x)

    np.testing.assert_array_equal(function(X), 2 * X)
    assert signature.probes() == [os.getpid()]


def test_threads_share_one_probe(twice, signature):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda size: twice(signature, X[:size]), range(1, 7)))
    np.testing.assert_array_equal(np.concatenate(results), np.concatenate([2 * X[:size] for size in range(1, 7)]))
    assert len(signature.probes()) == 1


def partitioned(target, signature, x):
    """Like JAX's cuDNN attention, it cannot be lowered without knowing the program's devices."""
    double = custom_partitioning(lambda x: 2 * x)
    double.def_partition(None, sharding_rule="i -> i")
    return double(x)


def test_a_candidate_that_needs_the_programs_devices(signature):
    operation = toy.declare(Candidate("partitioned", partitioned))
    with watch_kernels() as served:
        np.testing.assert_array_equal(jax.jit(partial(operation, signature))(X), 2 * X)
        np.testing.assert_array_equal(jax.jit(sharded(partial(operation, signature)))(X), 2 * X)
    assert [each.candidate for each in served] == ["partitioned"]


def marked(target, signature, x):
    return jnp.cosh(x)


def test_a_platform_that_is_absent_has_to_be_described(signature, cache):
    operation = toy.declare(Candidate("hopper", marked, Requires(platforms=("cuda",), exact_sm=Sm(9, 0))))
    function = jax.jit(partial(operation, signature))
    with pytest.raises(KernelUnavailable, match="assume_device"):
        function.trace(X).lower(lowering_platforms=("cuda",))
    with pytest.raises(KernelUnavailable, match="does not have"):
        operation.select(signature, DEVICES["H100"])

    for name, reached in (("H100", True), ("B200", False)):
        with assume_device(DEVICES[name]):
            assert ("cosh" in function.trace(X).lower(lowering_platforms=("cuda",)).as_text()) == reached
            assert "ready" not in {verdict.status for verdict in operation.select(signature).verdicts.values()}
    assert signature.probes() == [] and not list(cache.glob("verdicts/*"))
    np.testing.assert_array_equal(function(X), 2 * X)


def test_a_described_device_can_have_its_custom_call_built_under_a_private_name(twice, signature):
    with assume_device(describe(), build=True):
        assert "dsv2_trial" in jax.jit(partial(twice, signature)).lower(X).compile().as_text()
    with assume_device(describe(), interpret=True):
        assert twice.select(signature).verdicts["native"].reason == "has no interpreter"


def test_a_process_with_unlike_devices_is_served_by_the_portable_candidate(twice, signature, monkeypatch):
    monkeypatch.setattr("dsv2_platforms.selection.attached", lambda name: [describe(), DEVICES["T4"]])
    selection = twice.select(signature)
    assert (selection.selected, "unlike devices" in selection.found["native"].reason) == ("xla", True)
    with pytest.warns(KernelFallbackWarning, match="unlike devices") as warned:
        for operation in (twice, toy.declare(toy.NATIVE, name="again")):
            operation.select(signature).serving()
    assert len(warned) == 1


def test_importing_declares_and_does_nothing_else(script, together, cache, tmp_path):
    before = sorted(cache.rglob("*"))
    [said] = together(
        script("""
        import jax, dsv2_kernels, dsv2_platforms.targets
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a device has been opened.
        print(len(jax.devices("cpu")), len(dsv2_platforms.targets._registered))
        """)
    )
    assert (said, sorted(cache.rglob("*"))) == ("3 0\n", before)


def test_the_errors_come_without_jax(script):
    script("")
    check = "import sys; from dsv2_platforms import Error; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.slow
def test_hosts_choose_a_kernel_only_if_it_is_ready_on_all_of_them(script, together):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = script(f"""
        import os, sys, jax, dsv2_platforms
        host = int(sys.argv[1])
        here = "127.0.0.1:{port}"
        jax.distributed.initialize(here, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=here)
        if host == 1:
            os.environ["DSV2_CXX"] = "/no/such/c++"
        twice, mesh = toy.declare(toy.NATIVE), jax.sharding.Mesh(jax.devices(), "x")
        whole = dict(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        both = jax.shard_map(lambda x: twice(signature, x), **whole)
        with dsv2_platforms.watch_kernels() as served:
            jax.jit(both)(jax.device_put(toy.X, jax.NamedSharding(mesh, jax.P()))).block_until_ready()
        print("alone", twice.select(signature).selected, "together", served[0].candidate)
    """)
    said = together([*command, "0"], [*command, "1"])
    assert [each.splitlines()[-1] for each in said] == ["alone native together xla", "alone xla together xla"]
