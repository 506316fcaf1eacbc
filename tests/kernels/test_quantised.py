"""`project` and `experts` on quantised weights, against the formula in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dsv2
from dsv2_kernels import experts, project
from dsv2_kernels.project import OPERATION as PROJECT
from dsv2_kernels.quantised import Format, random_weight
from dsv2_platforms import Candidate, watch_kernels

FORMATS = [
    Format("fp8", 4, 8),
    Format("int8", 1, 24, "bfloat16"),
    Format("int4", 1, 6, "float16", zeros=True),
    Format("int4", 2, 12, "bfloat16"),
]


def by_the_manual(weight):
    format, values = weight.format, np.asarray(weight.values)
    *_, n, k = np.indices(weight.shape)
    if format.codes == "int4":
        codes = np.take_along_axis(values, k // 2, -1) >> 4 * (k % 2) & 15
    else:
        codes = values.view(ml_dtypes.float8_e4m3fn) if format.codes == "fp8" else values
    block = (*_, n // format.rows, k // format.group)
    zeros = weight.zeros[block] if format.zeros else {"fp8": 0, "int8": 128, "int4": 8}[format.codes]
    return (np.float64(codes) - zeros) * np.float64(weight.scales[block])


def mlp_weights(rng, formats, *stack, hidden=48, width=24):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return [random_weight(rng, (*stack, *s), f, "float32") for s, f in zip(shapes, formats, strict=True)]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: f"{format.codes}x{format.group}")
def test_project_beside_a_plain_weight(format):
    rng = np.random.default_rng(0)
    x, plain = np.float32(rng.normal(size=(2, 12, 48)))
    weight = random_weight(rng, (20, 48), format, "float32")
    got = jax.jit(project)(x, [weight, plain])
    for y, matrix in zip(got, (by_the_manual(weight), plain), strict=True):
        np.testing.assert_allclose(y, np.float64(x) @ matrix.T, atol=1e-4)


def test_experts_and_their_gradients_are_those_of_the_unpacked_weights():
    rng = np.random.default_rng(0)
    x, shares = np.float32(rng.normal(size=(9, 48))), np.float32(rng.uniform(size=(9, 2)))
    ids, stacks, shared = rng.integers(-1, 5, (9, 2)), mlp_weights(rng, FORMATS[:3], 5), mlp_weights(rng, FORMATS[1:])
    plain_stacks, plain_shared = ([np.float32(by_the_manual(w)) for w in mlp] for mlp in (stacks, shared))

    def loss(x, shares, up, gate, down, shared):
        return jnp.sin(experts(x, ids, shares, gate, up, down, shared=tuple(shared))).sum()

    run = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    got = run(x, shares, plain_stacks[1], stacks[0], stacks[2], shared)
    want = run(x, shares, plain_stacks[1], plain_stacks[0], plain_stacks[2], plain_shared)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)


@pytest.mark.parametrize("format", [Format("fp8", 128, 128), Format("int4", 1, 32, "bfloat16")], ids=["fp8", "int4"])
def test_no_expanded_stack_exists_forwards_or_backwards(format):
    count, width = 256, 256
    one = random_weight(np.random.default_rng(0), (1, width, width), format, "bfloat16")
    stack = jax.tree.map(lambda a: jax.ShapeDtypeStruct((count, *a.shape[1:]), a.dtype), one)

    def loss(x, ids, *stacks):
        return experts(x, ids, jnp.ones(ids.shape), *stacks).sum()

    x, ids = jax.ShapeDtypeStruct((4, width), "bfloat16"), jax.ShapeDtypeStruct((4, 2), "int32")
    program = jax.jit(jax.value_and_grad(loss)).lower(x, ids, stack, stack, stack).compile()
    assert program.memory_analysis().temp_size_in_bytes < stack.size / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: replace(w, scales=w.scales.T), r"scales .* \(5, 6\), not \(6, 5\)"),
        (lambda w: replace(w, zeros=np.zeros((5, 1), np.uint8)), r"zeros .* \(5, 6\), not \(5, 1\)"),
        (lambda w: replace(w, zeros=np.zeros((5, 6), np.int32)), "zeros .* uint8, not int32"),
        (lambda w: replace(w, values=w.values.view(np.int8)), "values .* uint8, not int8"),
        (lambda w: replace(w, values=w.values[:19]), "do not tile"),
    ],
)
def test_arrays_that_a_kernel_would_misread_are_refused(change, message):
    weight = change(random_weight(np.random.default_rng(0), (20, 48), FORMATS[0], "float32"))
    with pytest.raises(dsv2.Error, match=message):
        project(np.ones((3, 48), np.float32), [weight])


def test_a_kernel_is_chosen_for_the_arrays_that_a_weight_now_has():
    stacks = mlp_weights(np.random.default_rng(0), FORMATS[2:3] * 3, 2)
    stacks = [replace(stack, scales=np.float32(stack.scales), zeros=None) for stack in stacks]
    x = np.ones((1, 48), np.float32)
    with watch_kernels() as served:
        project(x, [stacks[0][0]])
        experts(x, np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32), *stacks)
    assert [set(each.signature.formats) for each in served] == [{Format("int4", 1, 6, "float32")}] * 2


def for_arrays(target, signature, x, weights, norm, residual):
    return tuple(jnp.matmul(x, weight.T, precision="highest") for weight in weights)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:project falls back from mine")
def test_a_candidate_that_knows_only_arrays_serves_those_and_no_others():
    rng = np.random.default_rng(0)
    x, weight = np.float32(rng.normal(size=(3, 48))), random_weight(rng, (20, 48), FORMATS[0], "float32")
    with dsv2.use_kernels(candidates={"project": Candidate("mine", for_arrays)}), watch_kernels() as served:
        [plain] = project(x, [np.float32(by_the_manual(weight))])
        [quantised] = project(x, [weight])
    assert [each.candidate for each in served] == ["mine", "xla"]
    np.testing.assert_allclose(quantised, plain, atol=1e-4)


def test_the_cuda_kernel_says_why_it_refuses():
    def reason(*formats):
        return PROJECT.candidates[0].accepts(replace(PROJECT.signatures[0], formats=formats))

    assert reason(Format("fp8", 128, 128), Format("fp8", 1, 64)) is None
    assert "not for each 6" in reason(FORMATS[2], FORMATS[2])
    assert "alike" in reason(None, Format("int4", 1, 32))
