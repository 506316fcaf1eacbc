from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2_kernels import experts
from dsv2_kernels.experts import grouped, ragged_dot, stream, xla
from dsv2_kernels.experts.reference import Signature, reference
from dsv2_kernels.quantised import Format
from dsv2_platforms import Error, assume_device, trial_target, watch_kernels
from tests.lanes import fitting
from tests.recorded import DEVICES


def problem(ids, count, hidden=24, width=20, shared_width=12, dtype="float32"):
    rng = np.random.default_rng(0)
    ids = np.asarray(ids, np.int32)

    def normal(*shape, scale=1.0):
        return np.resize((scale * rng.standard_normal(min(np.prod(shape), 1_000_003))).astype(jnp.dtype(dtype)), shape)

    def mlp(width, *stack):
        shapes = ((width, hidden), (width, hidden), (hidden, width))
        return tuple(normal(*stack, *shape, scale=shape[1] ** -0.5) for shape in shapes)

    x, weights = normal(len(ids), hidden), rng.uniform(0.1, 1, ids.shape).astype(np.float32)
    extras = (mlp(shared_width), normal(*x.shape)) if shared_width else (None, None)
    signature = Signature(dtype, hidden, width, ids.shape[1], shared_width, bool(shared_width))
    return signature, (x, ids, weights, *mlp(width, count), *extras)


def formula(x, ids, weights, gate, up, down, shared, residual):
    def mlp(x, *matrices):
        x, gate, up, down = (np.asarray(array, np.float64) for array in (x, *matrices))
        return (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T

    out = np.zeros(x.shape) if shared is None else mlp(x, *shared) + residual.astype(np.float64)
    for expert in np.intersect1d(ids, np.arange(len(gate))):
        tokens, slots = np.nonzero(ids == expert)
        np.add.at(out, tokens, weights[tokens, slots, None] * mlp(x[tokens], gate[expert], up[expert], down[expert]))
    return out


def assert_close(got, want, tolerance):
    """Row by row, so that one wrong token cannot hide among many."""
    error = np.linalg.norm(np.asarray(got, np.float64) - want, axis=1)
    np.testing.assert_array_less(error, tolerance * np.linalg.norm(want, axis=1) + 1e-30)


def routings(tokens, top_k, count):
    rng = np.random.default_rng(1)
    shape = (tokens, top_k)
    return {
        "even": rng.integers(0, count, shape),
        "skewed": np.minimum(rng.geometric(0.5, shape), count - 1),
        "one expert": np.full(shape, count - 1),
        "out of range": rng.integers(-3, count + 3, shape),
        "none": np.resize([-1, count, 2**31 - 1, -(2**31)], shape),
    }


def entry_point(signature, x, ids, weights, gate, up, down, shared, residual):
    return experts(x, ids, weights, gate, up, down, shared=shared, residual=residual)


PORTABLE = {"reference": reference, "xla": partial(xla.run, None), "ragged_dot": partial(ragged_dot.run, None)}


@pytest.mark.parametrize("name", PORTABLE)
@pytest.mark.parametrize(("tokens", "top_k", "count"), [(1, 3, 7), (45, 3, 7), (600, 2, 2)])
def test_every_routing_follows_the_formula(name, tokens, top_k, count):
    function = jax.jit(PORTABLE[name], static_argnums=0)
    for ids in routings(tokens, top_k, count).values():
        signature, arrays = problem(ids, count)
        assert_close(function(signature, *arrays), formula(*arrays), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2), ("float16", 2e-3)])
@pytest.mark.parametrize("tokens", [1, 19])
def test_the_entry_point_keeps_the_dtype(dtype, tolerance, tokens):
    signature, arrays = problem(routings(tokens, 2, 5)["even"], 5, shared_width=0, dtype=dtype)
    out = jax.jit(entry_point, static_argnums=0)(signature, *arrays)
    assert out.dtype == dtype
    assert_close(out, formula(*arrays), tolerance)


def test_gradients_are_the_references():
    def gradients(function, signature, arrays):
        return jax.jit(jax.grad(lambda *a: jnp.sin(function(signature, *a)).sum(), (0, 2, 3, 4, 5, 6, 7)))(*arrays)

    ids = routings(30, 3, 6)
    signature, arrays = problem(np.concatenate([ids["skewed"], ids["out of range"]]), 6)
    got, want = (gradients(function, signature, arrays) for function in (entry_point, reference))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), got, want)


def test_each_member_of_a_batch_has_its_own_routing():
    batch = np.stack(list(routings(9, 2, 5).values())).astype(np.int32)
    signature, (x, _, *rest) = problem(batch[0], 5)
    outs = jax.jit(jax.vmap(lambda ids: entry_point(signature, x, ids, *rest)))(batch)
    for ids, out in zip(batch, outs, strict=True):
        assert_close(out, formula(x, ids, *rest), 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_tiles_hold_each_choice_once_and_little_else(seed):
    rng = np.random.default_rng(seed)
    count, tokens = 16, (1, 50, 700)[seed % 3]
    ids = rng.choice(np.arange(-1, count + 1), (tokens, 4), p=rng.dirichlet(np.full(count + 2, 0.3))).astype(np.int32)
    used, owners, choices = jax.device_get(jax.jit(xla.cut_into_tiles, static_argnums=1)(ids, count))
    owners, choices = owners[:used], choices[:used]
    live = choices < ids.size
    served = np.flatnonzero((ids >= 0) & (ids < count))
    assert sorted(choices[live]) == list(served)
    assert (ids.ravel()[choices[live]] == np.repeat(owners, live.sum(1))).all()
    assert live.any(1).all()
    assert (~live.all(1)).sum() <= len(set(owners))
    assert choices.size <= 3 * ids.size


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_stacked_weights_are_not_copied(tokens):
    signature, arrays = problem(np.zeros((tokens, 2)), 64, hidden=128, width=128, dtype="bfloat16")
    compiled = jax.jit(PORTABLE["xla"], static_argnums=0).lower(signature, *arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arrays[3].nbytes / 4


def test_no_tokens_give_no_rows():
    signature, arrays = problem(np.zeros((0, 2)), 3, shared_width=0)
    assert entry_point(signature, *arrays).shape == (0, 24)


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x[0], "2, 2 and 3 axes"),
        (1, lambda ids: ids.astype(np.float32), "ids must be integers"),
        (2, lambda weights: weights[:, :1], r"weights must be float32\[4, 2\]"),
        (3, lambda gate: gate[:0], "there must be an expert"),
        (4, lambda up: up.astype(np.float16), "up must be float32"),
        (5, lambda down: down.swapaxes(1, 2), r"down must be float32\[3, 24, 20\]"),
        (6, lambda shared: shared[::-1], "the shared gate must be"),
        (7, lambda residual: residual[1:], "residual must be"),
    ],
)
def test_a_misfit_operand_is_named(position, spoil, message):
    signature, arrays = problem(np.zeros((4, 2)), 3)
    with pytest.raises(Error, match=message):
        entry_point(signature, *arrays[:position], spoil(arrays[position]), *arrays[position + 1 :])


def test_hopper_refuses_what_it_cannot_tile():
    assert grouped.WGMMA_CANDIDATE.accepts(Signature("bfloat16", 576, 384, 3, 96)) is None
    assert "float32" in grouped.WGMMA_CANDIDATE.accepts(Signature("float32", 2048, 1408, 6))
    assert "2048, 352 and 0" in grouped.WGMMA_CANDIDATE.accepts(Signature("bfloat16", 2048, 352, 6))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"max_tokens": 256}, "at most 128 tokens"),
        ({"hidden": 1664}, "1664 and 1408"),
        ({"shared_width": 2048}, "whole experts"),
        ({"shared_width": 5 * 1408}, "whole experts"),
        ({"top_k": 17}, "16 experts a token"),
        ({"formats": tuple(Format("fp8", 1, group) for group in (2048, 2048, 1408, 2048, 2048, 2816))}, None),
        ({"formats": tuple(Format("fp8", 1, group) for group in (256, 256, 128, 256, 256, 256))}, "of one size"),
        ({"formats": (Format("fp8", 128, 128),) * 6}, "for each row"),
        ({"formats": (Format("int8", 1, 128, zeros=True),) * 6}, "even number"),
    ],
)
def test_the_stream_refuses_what_it_cannot_lay_out(changes, reason):
    said = stream.accepts(replace(Signature("bfloat16", 2048, 1408, 6, 2816, max_tokens=128), **changes))
    assert reason in said if reason else said is None


@pytest.mark.parametrize("top_k", [1, 6, 16])
def test_the_stream_is_tried_with_tiles_of_every_height(top_k):
    ids = stream.examples(Signature("bfloat16", 128, 128, top_k, max_tokens=128))[0][1]
    assert {-(-np.count_nonzero(ids == expert) // 8) for expert in range(4)} == {1, 2, 3, 4}


@pytest.mark.parametrize(("count", "winner"), [(508, "cuda_stream"), (509, "cuda_wgmma")])
def test_a_batch_goes_to_the_stream_only_if_it_can_plan_every_expert(count, winner):
    x, stack = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((9, 128), (count, 128, 128)))
    with assume_device(DEVICES["H100"]), watch_kernels() as served:
        traced = jax.jit(experts).trace(x, np.zeros((9, 2), np.int32), np.ones((9, 2), np.float32), *[stack] * 3)
        traced.lower(lowering_platforms=("cuda",))
    assert [each.candidate for each in served] == [winner]


def test_the_stream_leaves_more_experts_than_it_can_plan_to_xla():
    signature, arrays = problem(routings(9, 2, 600)["even"], 600)
    assert_close(jax.jit(partial(stream.run, None, signature))(*arrays), formula(*arrays), 1e-5)


@pytest.fixture(scope="module", params=fitting([grouped.WGMMA_CANDIDATE, grouped.MMA_CANDIDATE]), ids=lambda c: c.name)
def kernel(request):
    return request.param


@pytest.fixture(scope="module")
def run(kernel):
    return jax.jit(partial(kernel.run, trial_target(kernel.custom_call)), static_argnums=0)


@pytest.mark.gpu
class TestGrouped:
    @pytest.mark.parametrize(
        ("tokens", "top_k", "count", "hidden", "width", "shared_width"),
        [
            (1, 2, 3, 64, 64, 0),
            (70, 6, 64, 576, 384, 384),
            (300, 11, 40, 320, 192, 456),
            (700, 6, 32, 512, 1408, 2816),  # Enough pieces for the shared MLP's to be spread among the others.
            (3000, 3, 5, 128, 64, 8),
            (500, 8, 2100, 64, 128, 128),
        ],
    )
    def test_every_routing_follows_the_formula(self, kernel, run, tokens, top_k, count, hidden, width, shared_width):
        shared_width += -shared_width % (32 if kernel is grouped.MMA_CANDIDATE else 8)
        for ids in routings(tokens, top_k, count).values():
            signature, arrays = problem(ids, count, hidden, width, shared_width, "bfloat16")
            assert_close(run(signature, *arrays), formula(*arrays), 1e-2)

    @pytest.mark.parametrize(("hidden", "width"), [(2048, 1408), (2048, 1536), (5120, 1536), (7168, 2048)])
    def test_published_widths(self, run, hidden, width):
        signature, arrays = problem(routings(40, 8, 2)["even"], 2, hidden, width, width, "bfloat16")
        assert_close(run(signature, *arrays), formula(*arrays), 1e-2)

    def test_every_tile_height_gives_a_token_the_same_bits(self, run):
        sizes = [16 * units + extra for units in range(15) for extra in (0, 1)]
        ids = np.random.default_rng(2).permutation(np.repeat(np.arange(len(sizes)), sizes))[:, None]
        signature, arrays = problem(ids, len(sizes), 448, 320, 0, "bfloat16")
        out = run(signature, *arrays)
        assert_close(out, formula(*arrays), 1e-2)
        few = run(signature, *(array[:20] for array in arrays[:3]), *arrays[3:])
        np.testing.assert_array_equal(few, np.asarray(out)[:20])

    def test_a_token_of_nans_and_unchosen_experts_touch_no_other(self, run):
        signature, arrays = problem(routings(50, 2, 3)["even"], 4, 128, 64, 64, "bfloat16")
        want = formula(*arrays)
        arrays[0][0] = np.nan
        for stack in arrays[3:6]:
            stack[3] = np.nan
        assert_close(np.asarray(run(signature, *arrays))[1:], want[1:], 1e-2)

    def test_tokens_beyond_the_workspace_take_several_passes(self, run, monkeypatch):
        monkeypatch.setattr(grouped, "WORKSPACE", 100_000)
        signature, arrays = problem(routings(201, 3, 4)["even"], 4, 128, 64, 64, "bfloat16")
        assert run.lower(signature, *arrays).as_text().count("Sort") == 4
        assert_close(run(signature, *arrays), formula(*arrays), 1e-2)

    def test_calls_that_overlap_in_one_graph_on_weights_made_in_it(self, run):
        """The first two share their sort, and the third reads the second's result."""
        signature, (x, ids, weights, gate, up, down, *rest) = problem(
            routings(600, 6, 32)["even"], 32, 512, 1408, 1408, "bfloat16"
        )

        def calls(x, gate, up, down):
            first, second = (
                run(signature, x, ids, weights, *stacks, -down, *rest) for stacks in ((gate, up), (up, gate))
            )
            return first, second, run(signature, second, ids, weights, -gate, up, down, *rest)

        graph = jax.jit(calls, compiler_options={"xla_gpu_graph_min_graph_size": 1})
        for turn in range(4):
            x = np.roll(x, turn, axis=0)
            first, second, third = jax.device_get(graph(x, gate, up, down))
            for got, tokens, stacks in (
                (first, x, (gate, up, -down)),
                (second, x, (up, gate, -down)),
                (third, second, (-gate, up, down)),
            ):
                np.testing.assert_array_equal(got, run(signature, tokens, ids, weights, *stacks, *rest))


@cache
def streamed(signature, sms=None):
    target = trial_target(stream.CANDIDATE.call_for(signature))
    target = replace(target, device=replace(target.device, cores=sms or target.device.cores))
    return jax.jit(partial(stream.run, target, signature))


@pytest.mark.gpu
@pytest.mark.parametrize("candidate", fitting([stream.CANDIDATE]), ids=lambda candidate: candidate.name)
class TestStream:
    @pytest.mark.parametrize(
        ("tokens", "top_k", "count", "hidden", "width", "shared_width", "dtype", "sms"),
        [
            (9, 1, 3, 256, 128, 512, "bfloat16", None),
            (128, 16, 508, 256, 128, 512, "bfloat16", None),
            (101, 6, 64, 256, 128, 512, "bfloat16", 1),
            (45, 3, 5, 1792, 2048, 0, "float16", None),
        ],
    )
    def test_every_routing_follows_the_formula(
        self, candidate, tokens, top_k, count, hidden, width, shared_width, dtype, sms
    ):
        for ids in routings(tokens, top_k, count).values():
            signature, arrays = problem(ids, count, hidden, width, shared_width, dtype)
            assert candidate.accepts(replace(signature, max_tokens=tokens)) is None
            assert_close(streamed(signature, sms)(*arrays), formula(*arrays), 1e-2)

    def test_a_token_has_the_same_bits_beside_any_others_and_their_nans(self, candidate):
        ids = np.random.default_rng(2).permutation(np.repeat(np.arange(6), [1, 8, 9, 24, 32, 33]))[:, None]
        signature, arrays = problem(ids, 7, 256, 128, 512, "bfloat16")
        out = np.asarray(streamed(signature)(*arrays))
        assert_close(out, formula(*arrays), 1e-2)
        arrays[0][0] = np.nan
        for stack in arrays[3:6]:
            stack[6] = np.nan
        few = streamed(signature)(*(array[:20] for array in arrays[:3]), *arrays[3:7], arrays[7][:20])
        np.testing.assert_array_equal(np.asarray(few)[1:], out[1:20])
