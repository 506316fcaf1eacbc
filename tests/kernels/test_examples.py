"""A kernel may pick its path by a size that is not in the signature. The gate's examples must reach those paths too."""

from dataclasses import replace
from functools import partial

import jax
import pytest

from dsv2_kernels.experts import OPERATION as EXPERTS
from dsv2_kernels.project import OPERATION as PROJECT
from dsv2_kernels.sparse_mla import OPERATION as SPARSE_MLA
from dsv2_platforms import Target
from tests.recorded import DEVICES


def attribute_over_examples(operation, name, signature, device, attribute):
    """The values that the candidate's first custom call is given."""
    run = next(each.run for each in operation.candidates if each.name == name)
    trace = jax.make_jaxpr(partial(run, Target(DEVICES[device]), signature))
    calls = [
        next(each for each in trace(*example).eqns if each.primitive.name == "ffi_call")
        for example in operation.examples(signature)
    ]
    return {dict(call.params["attributes"])[attribute] for call in calls}


@pytest.mark.parametrize("device", ["H100", "RTX 5090"])
def test_project_has_fewer_and_more_tiles_than_cores(device):
    examples = PROJECT.examples(replace(PROJECT.signatures[2], width=64))
    assert {len(weights[0]) / 16 > DEVICES[device].cores for _, weights, *_ in examples} == {False, True}


@pytest.mark.parametrize(
    ("name", "heads", "device"),
    [("cuda_wgmma", 128, "H100"), ("cuda_wgmma", 32, "H100"), ("cuda_mma", 16, "RTX 5090")],
)
def test_sparse_mla_is_tried_split_and_whole(name, heads, device):
    signature = replace(SPARSE_MLA.signatures[0], heads=heads)
    assert attribute_over_examples(SPARSE_MLA, name, signature, device, "split") == {False, True}


def test_experts_are_tried_with_the_shortest_and_the_tallest_tiles():
    signature = replace(EXPERTS.signatures[0], hidden=64, width=64, shared_width=64)
    assert attribute_over_examples(EXPERTS, "cuda_wgmma", signature, "H100", "tile_units") == {4, 13}
