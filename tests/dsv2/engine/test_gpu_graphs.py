"""The programs that only one GPU gets, compiled for an H100 that is not here. Nothing runs."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import dsv2
from dsv2.engine import programs as engine_programs
from dsv2.engine.compiler import compiler_options
from dsv2.engine.inputs import packed_size
from dsv2.engine.programs import Job, Programs
from dsv2.engine.shapes import BURST, Shape
from dsv2.model import PrefillPlan, abstract_model, new_pages
from dsv2.presets import PRESETS
from dsv2_kernels.cuda import early_start
from dsv2_kernels.routing import Route
from dsv2_platforms import assume_device
from tests.recorded import DEVICES, absent_h100s

# A program that was compiled without its devices cannot be read back from JAX's cache.
pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")]

ONE_LAYERS_CACHE = 4096 * 64 * 576 * 2


@pytest.fixture
def model():
    early_start.install()
    with assume_device(DEVICES["H100"], build=True):
        yield abstract_model(replace(PRESETS["v2-lite"].with_layers(9), vocab_size=4096), jnp.bfloat16)


@functools.cache
def on_the_card():
    return jax.sharding.make_single_device_sharding(*absent_h100s())


def placed(arrays):
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_the_card()), arrays)


def compiled(model, job, shape):
    weights, tree = jax.tree.flatten(model)
    programs, pages = Programs(tree, None, on_the_card(), "cuda"), jax.eval_shape(lambda: new_pages(model, 4096))
    inputs = (jax.ShapeDtypeStruct(size, jnp.int32) for size in [(packed_size(shape, 16),), (BURST, 2, 256)])
    programs.compile({(job, shape): placed((weights, pages, *inputs))})
    return programs


def kernels_that_write_to_moving_buffers(dump, program):
    """Our calls whose results XLA has put in one of the program's own, other than the cache."""
    [report] = dump.glob(f"*jit_{program}*buffer-assignment.txt")
    allocations = report.read_text().partition("\nTotal bytes")[0].split("\nallocation ")
    results = [text for text in allocations if "maybe-live-out" in text and ",64,576]|" not in text]
    assert results
    return re.findall(r"ffi_call\S*", "".join(results))


@pytest.mark.parametrize(
    ("job", "rows", "last", "loops"),
    [(Job.STEP, 1, "burst", [True]), (Job.STEP, 32, "burst", [True]), (Job.PROMPT, 32, "rest", [False] * 3)],
)
def test_a_decode_step_copies_no_cache_reads_its_weights_early_and_needs_little_patching(
    model, job, rows, last, loops, tmp_path, monkeypatch
):
    dumping = lambda *given, **how: compiler_options(*given, **how) | {"xla_dump_to": str(tmp_path)}  # noqa: E731
    monkeypatch.setattr(engine_programs, "compiler_options", dumping)
    programs = compiled(model, job, Shape.decode(rows))

    texts = [stage.as_text() for stage in programs._compiled.values()]
    assert [" while(" in text for text in texts] == loops
    assert all(any(f"settled = {digit}" in text for digit in range(1, 10)) for text in texts)
    assert all(
        stage.memory_analysis().temp_size_in_bytes < ONE_LAYERS_CACHE / 4 for stage in programs._compiled.values()
    )
    assert not kernels_that_write_to_moving_buffers(tmp_path, last)


def test_a_prefills_first_stage_runs_the_dense_layer_in_place(model):
    shape = Shape(512, 32, PrefillPlan(Route.DENSE, 512, 0))
    opening, layer, _ = compiled(model, Job.STEP, shape)._compiled.values()
    for memory in (opening.memory_analysis(), layer.memory_analysis()):
        assert memory.alias_size_in_bytes == ONE_LAYERS_CACHE > 4 * memory.temp_size_in_bytes


@pytest.mark.parametrize("batch", [1, 4])
def test_a_users_decode_step_keeps_no_activations_in_its_logits_buffer(model, batch, tmp_path):
    options = {"xla_gpu_autotune_level": 0, "xla_dump_to": str(tmp_path)}
    decode = jax.jit(dsv2.Model.decode, donate_argnames="cache", compiler_options=options)
    cache = jax.eval_shape(lambda: model.new_cache(batch, 512))
    decode.lower(*placed((model, jax.ShapeDtypeStruct((batch,), jnp.int32), cache))).compile()
    assert not kernels_that_write_to_moving_buffers(tmp_path, "decode")
