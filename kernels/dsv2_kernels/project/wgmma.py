"""`project` for a batch of tokens as one launch on Hopper. This side chooses the tiling; wgmma.cu has the rest."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from dsv2_kernels.cuda import custom_call, sms, weight_flags
from dsv2_kernels.cuda.weights import STEP
from dsv2_kernels.project import batch, cuda
from dsv2_kernels.project.reference import Signature, example
from dsv2_kernels.quantised import Weight
from dsv2_kernels.tokens import BATCH, MANY
from dsv2_platforms import Candidate, Requires, Sm, Target

SHARED_MEMORY = 227 * 1024
TILE_ROWS = 128
TILE_TOKENS = (16, 32, 64, 128)
STAGE_COLUMNS = 128
SHORT_WIDTH = 2048


def accepts(signature: Signature) -> str | None:
    if signature.dtype == "float16" and signature.eps is not None:
        return "applies no norm in float16, where a small token times a small gain would underflow"
    # cuBLAS multiplies these sooner, but by less than it costs the kernels on either side not to start early.
    return batch.accepts(signature, also_many=signature.residual and signature.width <= SHORT_WIDTH)


def choose_tiling(signature: Signature, rows: list[int], tokens: int, sms: int) -> tuple[int, int]:
    """The tokens of a tile, and how many blocks split its columns: as many as can all run at once."""
    tiles = math.ceil(2 * rows[0] / TILE_ROWS) if signature.gated else sum(math.ceil(n / TILE_ROWS) for n in rows)
    pairs = math.ceil(sms / 2)
    if tokens <= BATCH:
        tile_tokens = next(size for size in TILE_TOKENS if size >= tokens)
        # Two blocks that unpack fit an SM, and cover each other's latency.
        most = 8 if signature.formats and tokens <= 32 else 4
        # A cluster's SMs must be neighbours, which leaves some over.
        split = most if 4 * tiles <= 0.9 * sms else 2 if tiles <= pairs else 1
    else:
        tiles *= math.ceil(tokens / 128)
        tile_tokens, split = 64 if 2 * tiles <= pairs else 128, 2 if tiles <= pairs else 1
    stages = math.ceil(signature.width / STAGE_COLUMNS)
    return tile_tokens, min(split, 1 << stages.bit_length() - 1)


def run(
    target: Target,
    signature: Signature,
    x: Array,
    weights: tuple[Weight, ...],
    norm: Array | None,
    residual: Array | None,
) -> tuple[Array, ...]:
    tile_tokens, split = map(np.int32, choose_tiling(signature, list(map(len, weights)), len(x), sms(target)))
    return cuda.call(
        target, "ProjectWgmma", signature, x, weights, norm, residual, tile_tokens=tile_tokens, split=split
    )


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """With many SMs each is split as far as can be. With few, two tiles are split in two, and more are not split."""
    two_tiles = 83 if signature.weights > 1 else 211
    if signature.max_tokens == MANY:
        return [example(signature, 75, two_tiles), example(signature, 139, 300)]
    return [example(signature, tokens, rows) for tokens in (13, 29, 61) for rows in (two_tiles, 300)]


CANDIDATE = Candidate(
    "cuda_wgmma",
    run,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0)),
    accepts,
    shared_memory=lambda signature: SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_suffix(".cu"),
        "ProjectWgmma",
        MOST_TOKENS=TILE_TOKENS[-1],
        MOST_WEIGHTS=cuda.MOST_WEIGHTS,
        SHARED_MEMORY=SHARED_MEMORY,
        STAGE_COLUMNS=STAGE_COLUMNS,
        STEP=STEP,
        TILE_ROWS=TILE_ROWS,
    ),
    examples=examples,
    flags=weight_flags,
)
