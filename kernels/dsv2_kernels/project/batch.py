"""`project` for a batch of decoding tokens as one CUDA launch. This side chooses the tile; batch.cu has the rest."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from dsv2_kernels.cuda import AMPERE_OR_LATER, custom_call, sms, weight_flags
from dsv2_kernels.cuda.weights import STEP
from dsv2_kernels.project import cuda
from dsv2_kernels.project.reference import Signature, example
from dsv2_kernels.quantised import Weight
from dsv2_kernels.tokens import BATCH, FEW, MANY
from dsv2_platforms import Candidate, Target

SHARED_MEMORY = 96 * 1024  # For two stages. It takes more where there is more.
TILES = ((128, 64), (32, 32), (32, 16), (16, 16))  # Rows and tokens.


def accepts(signature: Signature, also_many: bool = False) -> str | None:
    if signature.max_tokens is not None and signature.max_tokens <= FEW:
        return f"serves more than {FEW} tokens"
    # Beyond BATCH cuBLAS is quicker with plain weights, unless it needs a launch for each of several small ones.
    replaces_many_launches = signature.weights > 1 and not signature.gated
    return cuda.accepts(signature, MANY if signature.formats or replaces_many_launches or also_many else BATCH)


def choose_tile(rows: int, tokens: int, sms: int) -> tuple[int, int]:
    """The largest that gives most SMs a block, since a larger one reads the tokens and the rows less often."""
    tiles = TILES[:2] if tokens > BATCH else TILES
    for tile_rows, tile_tokens in tiles:
        if tile_tokens < 2 * tokens and math.ceil(rows / tile_rows) * math.ceil(tokens / tile_tokens) >= 0.8 * sms:
            return tile_rows, tile_tokens
    return tiles[-1]


def run(
    target: Target,
    signature: Signature,
    x: Array,
    weights: tuple[Weight, ...],
    norm: Array | None,
    residual: Array | None,
) -> tuple[Array, ...]:
    rows, tokens = map(np.int32, choose_tile(sum(map(len, weights)), len(x), sms(target)))
    return cuda.call(target, "ProjectBatch", signature, x, weights, norm, residual, tile_rows=rows, tile_tokens=tokens)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """With few SMs each takes one of the larger tiles, and with many the smallest."""
    sizes = ((75, 40), (75, 300)) if signature.max_tokens == MANY else ((13, 83), (29, 83), (61, 300))
    return [example(signature, tokens, rows) for tokens, rows in sizes]


CANDIDATE = Candidate(
    "cuda_mma",
    run,
    AMPERE_OR_LATER,
    accepts,
    shared_memory=lambda signature: SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_suffix(".cu"),
        "ProjectBatch",
        MOST_WEIGHTS=cuda.MOST_WEIGHTS,
        SHARED_MEMORY=SHARED_MEMORY,
        STEP=STEP,
    ),
    examples=examples,
    flags=weight_flags,
)
