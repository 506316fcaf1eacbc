"""The gate refuses a kernel that is right on its first launch, or for most sizes, and wrong otherwise."""

import shutil
from dataclasses import replace

import pytest

from dsv2_platforms import Status, describe, use_kernels
from dsv2_platforms.devices import attached
from tests.kernels.custom_calls import KERNELS, one_case_each
from tests.recorded import DEVICES

pytestmark = pytest.mark.gpu
CASES = one_case_each(describe() if attached("gpu") else DEVICES["H100"])
RECORDED = [case for case in CASES if "STREAM_HANDLER" not in case.values[1].custom_call.source.read_text()]

# A file, a piece of it, and what takes that piece's place.
STAGES = {
    "record": ("cuda/launch.cuh", "dims{sizes(shape.grid),", "dims{sizes(dim3(shape.cluster)),"),
    "update": ("cuda/launch.cuh", "take(frame_->api->update_launch(frame_->record_ctx, *command, &values))", "{}"),
}
PATHS = {
    "settled weights": ("project-cuda", "project/cuda.cu", "results, norm, eps,", "results, norm, eps + settled,"),
    "tiles of eight units": (
        "experts-cuda_wgmma",
        "experts/grouped/wgmma.cuh",
        "* second[i];",
        "* second[i] * (m.tile_units != 8);",
    ),
    "tiles seven units tall": (
        "experts-cuda_wgmma",
        "experts/grouped/wgmma.cuh",
        "* second[i];",
        "* second[i] * (kUnits != 7);",
    ),
    "a block's second piece": (
        "experts-cuda_wgmma",
        "experts/grouped/wgmma.cuh",
        "= gridDim.x + (T::kStreams",
        "= 2 * gridDim.x + (T::kStreams",
    ),
    "a shared MLP spread among the experts": (
        "experts-cuda_wgmma",
        "experts/grouped/wgmma.cuh",
        "spread + ticket - before;",
        "spread + (ticket - before) / 2;",
    ),
    "weights fetched while the way up runs": (
        "experts-cuda_stream",
        "experts/stream/matmul.cuh",
        "index % kStages);",
        "(index + m.settled) % kStages);",
    ),
    "spans that go by ticket": (
        "experts-cuda_stream",
        "experts/stream/matmul.cuh",
        "ticket = gridDim.x +",
        "ticket = 2 * gridDim.x +",
    ),
    "tiles of three runs": (
        "experts-cuda_stream",
        "experts/stream/matmul.cuh",
        "kRun * (kRuns - 1))",
        "kRun * (kRuns - (kRuns != 3)))",
    ),
    "tall tiles five units tall": (
        "experts-cuda_mma",
        "experts/grouped/mma.cu",
        "index < count; ++index",
        "index < count - (kUnits == 5); ++index",
    ),
    "a second window of keys": (
        "mla_prefill-cuda_mma",
        "mla_prefill/mma.cu",
        "first += kWindow",
        "first += 2 * kWindow",
    ),
    "a block's second item": (
        "mla_prefill-cuda_wgmma",
        "mla_prefill/wgmma/load.cuh",
        "next = gridDim.x +",
        "next = 2 * gridDim.x +",
    ),
    "a second group of heads": (
        "mla_prefill-cuda_wgmma",
        "mla_prefill/wgmma/load.cuh",
        "rest / p.tiles * p.head_group",
        "rest / p.tiles",
    ),
    "an output that is rescaled": (
        "mla_prefill-cuda_wgmma",
        "mla_prefill/wgmma/compute.cuh",
        "? decay.y : decay.x;",
        "? decay.y : 1;",
    ),
    "a latent's second vector": (
        "mla_prepare-cuda",
        "mla_prepare/cuda.cu",
        "if (column >= p.latent) break;",
        "if (column >= 256) break;",
    ),
    "one sequence's merge": (
        "mla_decode-cuda_mma",
        "mla_decode/launch.cuh",
        "dim3(blocks,",
        "dim3(blocks - (blocks == 1),",
    ),
    "a crew's second round of parts": (
        "mla_attend-cuda",
        "mla_attend/values.cuh",
        "left -= kMany",
        "left -= 2 * kMany",
    ),
    "one token's norm": (
        "choose_experts-cuda",
        "choose_experts/cuda.cu",
        "w >> shift == token",
        "w >> min(shift, 2) == token",
    ),
    "a router's cluster of eight tokens": (
        "choose_experts-cuda_resident",
        "choose_experts/resident.cu",
        "t < tokens && column",
        "t < min(tokens, 7) && column",
    ),
    "a slot's second tile": (
        "experts-cuda_single",
        "experts/single.cu",
        "memory.sums[index].put(warp, sum)",
        "memory.sums[index].put(warp, index < kUpSlots ? sum : float2{})",
    ),
    "one token's projection": ("project-cuda", "project/cuda.cu", "w += 4", "w += 8"),
    "a projection's tallest tile": (
        "project-cuda_wgmma",
        "project/wgmma.cu",
        "= products[i];",
        "= products[i] * (kTokens != 128);",
    ),
    "the indexer's decode": (
        "index_topk-cuda",
        "index_topk/cuda.cu",
        "in, rows_per_block)",
        "in, rows_per_block - decoding)",
    ),
}


def verdict_on_mutant(folder, operation, candidate, signature, file, right, wrong):
    shutil.copytree(KERNELS, folder, dirs_exist_ok=True)
    text = (folder / file).read_text()
    assert text.count(right) == 1
    (folder / file).write_text(text.replace(right, wrong))
    call = replace(candidate.custom_call, source=folder / candidate.custom_call.source.relative_to(KERNELS))
    mutant = replace(candidate, name="mutant", custom_call=call)
    with use_kernels(candidates={operation.name: mutant}):
        verdict = operation.select(signature).verdict(mutant)
    print(verdict)
    return verdict


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("operation", "candidate", "signature"), RECORDED)
def test_a_broken_stage_is_refused(tmp_path, operation, candidate, signature, stage):
    verdict = verdict_on_mutant(tmp_path, operation, candidate, signature, *STAGES[stage])
    assert verdict.status is Status.WRONG_RESULT and "in the third launch" in verdict.reason


@pytest.mark.parametrize(
    ("case", "mutation"),
    [
        pytest.param(case, rest, id=name)
        for name, (kernel, *rest) in PATHS.items()
        for case in CASES
        if case.id == kernel
    ],
)
def test_a_path_that_only_some_sizes_take_is_refused_when_broken(tmp_path, case, mutation):
    assert verdict_on_mutant(tmp_path, *case.values, *mutation).status is Status.WRONG_RESULT
