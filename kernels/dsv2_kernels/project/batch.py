"""`project` for a batch of decoding tokens as one CUDA launch. This side chooses the tile; batch.cu has the rest."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from dsv2_kernels.cuda import AMPERE_OR_LATER, custom_call, sms, weight_flags
from dsv2_kernels.cuda.weights import STEP
from dsv2_kernels.formulas import rms_norm
from dsv2_kernels.project import cuda
from dsv2_kernels.project.reference import Signature, example
from dsv2_kernels.quantised import Formats, Weight
from dsv2_kernels.tokens import FEW
from dsv2_platforms import Candidate, Target

SHARED_MEMORY = 96 * 1024  # For two stages. It takes more where there is more.
TILES = ((128, 64), (32, 32), (32, 16), (16, 16))  # Rows and tokens.


def most_tokens(formats: Formats) -> int:
    """Beyond this cuBLAS is as quick, even if XLA has to unpack the weights for it."""
    return 64 if formats else 16


def accepts(signature: Signature) -> str | None:
    if signature.max_tokens is not None and signature.max_tokens <= FEW:
        return f"serves more than {FEW} tokens"
    return cuda.accepts(signature, most_tokens(signature.formats))


def choose_tile(rows: int, tokens: int, sms: int) -> tuple[int, int]:
    """The largest that gives most SMs a block, since a larger one reads the tokens and the rows less often."""
    for tile_rows, tile_tokens in TILES:
        if tile_tokens < 2 * tokens and math.ceil(rows / tile_rows) * math.ceil(tokens / tile_tokens) >= 0.8 * sms:
            return tile_rows, tile_tokens
    return TILES[-1]


def run(
    target: Target,
    signature: Signature,
    x: Array,
    weights: tuple[Weight, ...],
    norm: Array | None,
    residual: Array | None,
) -> tuple[Array, ...]:
    if norm is not None and signature.eps is not None and signature.dtype == "float16":
        x, norm = rms_norm(x, norm, signature.eps), None  # The kernel's weight times a small gain would underflow.
    rows, tokens = map(np.int32, choose_tile(sum(map(len, weights)), len(x), sms(target)))
    return cuda.call(target, "ProjectBatch", signature, x, weights, norm, residual, tile_rows=rows, tile_tokens=tokens)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """With few SMs each takes one of the larger tiles, and with many the smallest."""
    sizes = (13, 83), (29, 83), (61, 300)
    return [example(signature, tokens, rows) for tokens, rows in sizes if tokens <= most_tokens(signature.formats)]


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
