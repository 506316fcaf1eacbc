"""Every operation inside a caller's `jax.shard_map`, and on arrays that lie on a caller's mesh."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from dsv2_kernels import project
from dsv2_platforms import assume_device, compare_by_dtype, use_kernels, watch_kernels
from dsv2_platforms.probe import expected_results
from tests.lanes import OPERATIONS, made_for
from tests.recorded import DEVICES

each_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
SMALL = {"hidden": 64, "width": 64, "shared_width": 64, "vocab": 512, "k": 64, "heads": 4}


@functools.cache
def problem(operation):
    first = operation.signatures[0]
    signature = replace(first, **{name: size for name, size in SMALL.items() if name in vars(first)})
    example = operation.examples(signature)[0]
    return signature, example, expected_results(operation.reference, signature, [example])[0]


def first_varies(operation, signature, mesh):
    """The operation on each device's own first operand, stacked, and on the same other operands."""

    def local(first, *rest):
        return jax.tree.map(lambda result: result[None], operation(signature, first[0], *rest))

    def call(first, *rest):
        stacked = jnp.stack([first] * mesh.size)
        return jax.shard_map(local, mesh=mesh, in_specs=(P("data"), *[P()] * len(rest)), out_specs=P("data"))(
            stacked, *rest
        )

    return call


def auto_mesh():
    return jax.sharding.Mesh(jax.devices()[:2], "data")


@each_operation
def test_inside_a_plain_shard_map(operation):
    signature, example, want = problem(operation)
    stacked = jax.device_get(jax.jit(first_varies(operation, signature, auto_mesh()))(*example))
    got = jax.tree.map(lambda result: result[1], stacked)
    assert (operation.compare or compare_by_dtype)(signature, example, got, want) is None


def split(mesh, array):
    even = [axis for axis, size in enumerate(array.shape) if size % 2 == 0]
    return jax.device_put(array, jax.NamedSharding(mesh, P(*[None] * even[0], "data") if even else P()))


@each_operation
@pytest.mark.parametrize("where", ["inside a shard_map", pytest.param("split", marks=pytest.mark.slow)])
def test_derivatives(operation, where):
    signature, example, _ = problem(operation)
    leaves, tree = jax.tree.flatten(example)
    function = first_varies(operation, signature, auto_mesh())
    if where == "split":
        function = functools.partial(operation, signature)
        leaves[0] = split(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), leaves[0])
    moving = {index: leaf for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)}

    def loss(moved):
        arrays = tree.unflatten([moved.get(index, leaf) for index, leaf in enumerate(leaves)])
        results = jax.tree.leaves(function(*arrays))
        return sum(result.astype(jnp.float32).sum() for result in results)

    # Loops of unknown length have no reverse mode.
    if operation.is_backward or operation.name in ("index_topk", "sample"):
        shapes = jax.eval_shape(lambda moved: jax.jvp(loss, (moved,), (moved,)), moving)
        assert [each.shape for each in shapes] == [(), ()]
    else:
        shapes = jax.eval_shape(jax.grad(loss), moving)
        assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, moving)


@each_operation
@pytest.mark.parametrize("kind", ["Explicit", pytest.param("Auto", marks=pytest.mark.slow)])
def test_on_arrays_that_are_split_over_a_mesh(operation, kind):
    signature, example, want = problem(operation)
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices()[:2])
    got = jax.device_get(operation(signature, *jax.tree.map(functools.partial(split, mesh), example)))
    assert (operation.compare or compare_by_dtype)(signature, example, got, want) is None


def kernels():
    for name in ("H100", "TPU v5e"):
        firsts = {case[:2]: case[2] for case in reversed(made_for(DEVICES[name]))}
        for (operation, candidate), signature in firsts.items():
            if candidate.requires.platforms and "cudnn" not in candidate.requires.tools:  # It needs the library.
                yield pytest.param(operation, candidate, signature, name, id=f"{operation.name}-{candidate.name}")


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "candidate", "signature", "device"), list(kernels()))
def test_every_kernel_lowers_on_a_callers_mesh(operation, candidate, signature, device):
    example = jax.tree.map(jax.ShapeDtypeStruct.like, operation.examples(signature)[0])
    explicit = jax.NamedSharding(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2]), P())
    programs = [
        (first_varies(operation, signature, auto_mesh()), example),
        (functools.partial(operation, signature), jax.tree.map(lambda each: each.update(sharding=explicit), example)),
    ]
    for function, arrays in programs:
        with assume_device(DEVICES[device]), use_kernels(f"{operation.name}={candidate.name}"), watch_kernels() as seen:
            jax.jit(function).trace(*arrays).lower(lowering_platforms=(DEVICES[device].platform,))
        assert [each.candidate for each in seen] == [candidate.name]


def test_a_result_that_no_split_operand_feeds_stays_replicated():
    x, weight = np.ones((4, 64), np.float32), np.ones((32, 64), np.float32)
    specs = {"in_specs": (P(), [P("data"), P()]), "out_specs": (P(None, "data"), P())}
    results = jax.jit(jax.shard_map(project, mesh=auto_mesh(), **specs))(x, [weight, weight])
    np.testing.assert_array_equal(results, np.full((2, 4, 32), 64))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_the_portable_candidate_leaves_split_tokens_split(kind):
    mesh = jax.make_mesh((2,), ("data",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices()[:2])
    x = jax.device_put(np.ones((4, 64), np.float32), jax.NamedSharding(mesh, P("data")))
    program = jax.jit(project).lower(x, [np.ones((32, 64), np.float32)]).compile()
    assert "all-gather" not in program.as_text() and program.output_shardings[0].is_equivalent_to(x.sharding, 2)
