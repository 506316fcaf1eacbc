"""A kernel may pick its path by a size that is not in the signature. The gate's examples must reach those paths too.

Such a choice is made in Python and passed as an attribute of the custom call, where these tests can see it.
"""

import functools
import re
from collections import defaultdict
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv2.model import PrefillPlan, Step, abstract_model, forward, head, new_pages
from dsv2.presets import PRESETS
from dsv2_kernels.experts import OPERATION as EXPERTS
from dsv2_kernels.experts import grouped
from dsv2_kernels.project import OPERATION as PROJECT
from dsv2_kernels.project import batch as batch_project
from dsv2_kernels.routing import Route
from dsv2_kernels.tokens import MANY
from dsv2_platforms import Target
from dsv2_platforms.dispatch import traced_calls
from dsv2_platforms.launches import targets_to_try
from tests.kernels.custom_calls import CUSTOM_CALLS, KERNELS
from tests.kernels.expectations import AMPERE_OR_LATER, HOPPER
from tests.recorded import DEVICES

DECODES = [(batch, batch, None) for batch in (1, 4, 8, 16, 64, 256)]
PREFILL_TOKENS = (128, 1024, 4096)


def paths(candidate, target, signature, arrays):
    """Each handler that the candidate calls, with its attributes."""
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
    jaxpr = jax.make_jaxpr(functools.partial(candidate.run, target, signature))(*shapes)
    calls = [each.params for each in jaxpr.eqns if each.primitive.name == "ffi_call"]
    assert calls
    # The count of experts only bounds the ids.
    return {(call["target_name"], *sorted(a for a in call["attributes"] if a[0] != "experts")) for call in calls}


def real_calls(preset):
    config = PRESETS[preset]
    model = abstract_model(config.with_layers(config.moe_layers.index(True) + 1), jnp.bfloat16)
    calls, routes = defaultdict(list), (Route.MQA, Route.MASKED) if config.indexer else (Route.DENSE,)
    prefills = [(tokens, 2, PrefillPlan(route, tokens, 0)) for tokens in PREFILL_TOKENS for route in routes]
    for tokens, batch, plan in DECODES + prefills:

        def step(model, tokens=tokens, batch=batch, plan=plan):
            where = Step(*jnp.zeros((2, batch), jnp.int32), jnp.zeros((batch, 256), jnp.int32), plan)
            return head(model, forward(model, jnp.zeros(tokens, jnp.int32), where, new_pages(model, 64))[0][:batch])

        for operation, signature, arrays in traced_calls(step, model):
            calls[operation, signature].append(arrays)
    return calls


@pytest.mark.parametrize("preset", ["v2-lite", pytest.param("v3.2", marks=pytest.mark.slow)])
def test_every_path_that_a_real_step_takes_is_probed(preset):
    checked = set()
    for (operation, signature), calls in real_calls(preset).items():
        for candidate in operation.candidates:
            devices = [DEVICES[name] for name in ("H100", "L4") if not candidate.refusal(signature, DEVICES[name])]
            examples = operation.examples_for(candidate)(signature) if candidate.custom_call and devices else []
            for target in map(Target, devices if examples else []):
                tried = [paths(candidate, each, signature, one) for each in targets_to_try(target) for one in examples]
                taken = [paths(candidate, target, signature, arrays) for arrays in calls]
                assert set().union(*taken) - set().union(*tried) == set(), f"{operation.name}/{candidate.name}"
                checked.add((operation.name, candidate.name))
    assert len(checked) >= 7


@pytest.mark.parametrize(
    "preset", [name if name == "v3.2" else pytest.param(name, marks=pytest.mark.slow) for name in PRESETS]
)
def test_whatever_reaches_a_kernel_of_ours_on_hopper_does_on_every_card_and_in_float16(preset):
    def ours(operation, signature, card):
        special = [each for each in operation.candidates[:-1] if each.name != "cudnn"]
        return any(not each.refusal(signature, DEVICES[card]) for each in special)

    def in_float16(signature):
        return replace(signature, **{name: "float16" for name, value in vars(signature).items() if value == "bfloat16"})

    def is_quicker_by_cublas(operation, signature):
        """Hopper takes such a projection from it only so that the kernels on either side can start early."""
        is_lone = operation is PROJECT and signature.residual and not signature.formats
        return is_lone and signature.max_tokens == MANY and signature.width <= 2048

    calls = [call for call in real_calls(preset) if ours(*call, "H100")]
    assert {operation.name for operation, _ in calls} >= {"choose_experts", "experts", "mla_prefill", "project"}
    for operation, signature in calls:
        for card in HOPPER if is_quicker_by_cublas(operation, signature) else AMPERE_OR_LATER:
            assert ours(operation, signature, card) and ours(operation, in_float16(signature), card), (signature, card)


@pytest.mark.parametrize("name", ["WGMMA", "UNPACKING_WGMMA", "MMA"])
@pytest.mark.parametrize("top_k", [1, 6, 8, 16])
def test_the_grouped_matmul_is_tried_with_tiles_of_every_height(name, top_k):
    kernel = getattr(grouped, name)
    signature = replace(EXPERTS.signatures[0], hidden=64, width=64, shared_width=64, top_k=top_k)
    heights = defaultdict(set)
    for example in kernel.examples(signature):
        calls = paths(kernel, Target(DEVICES["H100"]), signature, example)
        [limit] = {value for _, *attributes in calls for key, value in attributes if key == "tile_units"}
        groups = (-(-np.count_nonzero(example[1] == expert) // grouped.UNIT) for expert in range(4))
        heights[limit] |= {units for units in groups if 0 < units <= limit}
    assert set(heights) == set(kernel.tile_units)
    # Only where weights are unpacked does wgmma have other instructions for each limit.
    for limit in kernel.tile_units if name == "UNPACKING_WGMMA" else kernel.tile_units[-1:]:
        assert heights[limit] == set(range(1, limit + 1))


def test_a_batch_of_quantised_projections_is_tried_with_every_tile():
    candidate = batch_project.CANDIDATE
    signature = next(each for each in PROJECT.signatures if each.formats and not candidate.accepts(each))
    signature = replace(signature, width=128)
    tried = [
        dict(attributes)
        for example in candidate.examples(signature)
        for target in targets_to_try(Target(DEVICES["H100"]))
        for _, *attributes in paths(candidate, target, signature, example)
    ]
    assert {(each["tile_rows"], each["tile_tokens"]) for each in tried} == set(batch_project.TILES)


@pytest.mark.parametrize("call", CUSTOM_CALLS, ids=lambda call: str(call.source.relative_to(KERNELS)))
def test_every_size_that_python_mirrors_is_asserted_by_the_source(call):
    files = [*call.source.parent.glob("*.cuh"), call.source, *KERNELS.glob("cuda/*.cuh")]
    assertions = " ".join(text for file in files for text in re.findall(r"static_assert\(.*?;", file.read_text(), re.S))
    assert [flag for flag in call.flags if not re.search(rf"\b{flag[2:].partition('=')[0]}\b", assertions)] == []


def test_device_instructions_have_one_home():
    """Outside cuda/, the only assembly is the empty kind, which steers the compiler."""
    sources = [path for path in KERNELS.rglob("*.cu*") if path.suffix in (".cu", ".cuh") and path.parent.name != "cuda"]
    assert len(sources) > 15
    assert [path.name for path in sources if re.search(r'\basm\b[^"]*"[^"]', path.read_text())] == []
