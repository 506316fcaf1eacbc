"""The engine's steps for DeepSeek-V3 in block-scaled fp8, compiled for eight H200s that are not here. Nothing runs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from dsv2.checkpoint.formats import held_shapes
from dsv2.checkpoint.parameters import set_weights, weights_of
from dsv2.engine.inputs import packed_size
from dsv2.engine.programs import Job, Programs
from dsv2.engine.scheduler import Batch, Chunk, Kind
from dsv2.engine.shapes import BURST, Buckets, activation_bytes
from dsv2.engine.sizing import SPARE_BYTES, pages_for
from dsv2.memory import bytes_per_device
from dsv2.model import abstract_model, new_pages, page_bytes
from dsv2.model.sharding import placement
from dsv2.presets import PRESETS
from dsv2_kernels.cuda import early_start
from dsv2_kernels.quantised import Format
from dsv2_platforms import assume_device, watch_kernels
from tests.recorded import DEVICES, absent_h100s

# A program that was compiled without its devices cannot be read back from JAX's cache.
pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")]
CARD_BYTES, CACHE_TOKENS = 141 * 10**9, 262_144


@pytest.fixture(scope="module")
def model():
    cards = absent_h100s(8, CARD_BYTES)
    early_start.install()
    model = abstract_model(PRESETS["v3"], jnp.bfloat16, Mesh(np.reshape(cards, (8, 1)), ("tensor", "expert")))
    plain = weights_of(model)
    stored = {path: Format("fp8", 128, 128) for path in plain if "lm_head" not in path}
    set_weights(model, held_shapes(plain, stored, None))
    return model


@pytest.mark.parametrize(("kind", "requests"), [(Kind.PREFILL, 1), (Kind.DECODE, 1), (Kind.DECODE, 256)])
def test_a_step_keeps_to_the_memory_plan_and_gathers_only_logits(model, kind, requests):
    config, whole = model.config, placement(model.mesh)
    buckets = Buckets.choose(model, False, CARD_BYTES, None, None)
    count = buckets.limits.step_tokens if kind is Kind.PREFILL else 1
    shape = buckets.shape(model, Batch(kind, [Chunk(None, 4096, count, True)] * requests, []))
    weights, tree = jax.tree.flatten(model)
    inputs = jax.eval_shape(
        lambda: (
            new_pages(abstract_model(config, model.dtype), pages_for(CACHE_TOKENS)),
            jnp.zeros(packed_size(shape, pages_for(config.max_position_embeddings)), jnp.int32),
            jnp.zeros((BURST, 2, buckets.limits.batch), jnp.int32),
        )
    )
    inputs = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=whole), inputs)
    programs = Programs(tree, model.mesh, whole, "cuda")
    with assume_device(DEVICES["H100"], build=True), watch_kernels() as served:
        programs.compile({(Job.STEP, shape): (weights, *inputs)})
    assert {each.candidate[:4] for each in served if each.operation == "experts"} == {"cuda"}

    workspace = buckets.limits.step_tokens * activation_bytes(model) + SPARE_BYTES
    cache = pages_for(CACHE_TOKENS) * page_bytes(config, model.dtype, model.mesh)
    assert bytes_per_device(weights) + cache + workspace < 0.92 * CARD_BYTES
    moved = set()
    for stage in programs._compiled.values():
        memory = stage.memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < workspace
        moved |= set(re.findall(r"= \w+\[([\d,]*)\]\S* all-(?:gather|to-all)(?:-done)?\(", stage.as_text()))
    assert {np.prod([*map(int, sizes.split(","))]) for sizes in moved} == {shape.rows * config.vocab_size}
