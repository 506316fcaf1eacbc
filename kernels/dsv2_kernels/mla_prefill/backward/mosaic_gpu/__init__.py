"""Attention's backward pass for Hopper, in Pallas's Mosaic GPU dialect.

One kernel holds a tile of keys and walks the queries that see it (`scores`). It sums the values' gradient, and writes
the scores' gradient, in 16 bits, to a workspace. Two matmuls over the tiles that it wrote then give the gradients of
the keys and the queries (`launch`). So no product is computed twice and no sum needs atomics: the same inputs give the
same bits. A few heads at a time share the workspace, which bounds it.
"""

from typing import Any

import numpy as np

from dsv2_kernels.mla_prefill.backward import reference
from dsv2_kernels.mla_prefill.backward.reference import Gradients, Signature
from dsv2_kernels.mla_prefill.mosaic_gpu import accepts
from dsv2_platforms import Candidate, Requires, Sm, Target


def run(target: Target, signature: Signature, *arrays: Any) -> Gradients:
    from dsv2_kernels.mla_prefill.backward.mosaic_gpu.launch import gradients  # Slow to import, as in the forward pass.

    return gradients(target, signature, *arrays)


def examples(signature: Signature) -> list[tuple[Any, ...]]:
    """Also a walk that goes round every ring of stages, with more heads than a card with few SMs takes at a time."""
    long = reference.example(signature, np.random.default_rng(1), (640, 640, 6), [640], [0], [640], [0])
    return [*reference.examples(signature), long]


MOSAIC_GPU = Candidate[Signature](
    "mosaic_gpu",
    run,
    Requires(platforms=("cuda",), exact_sm=Sm(9, 0), tools=("ptxas",)),
    lambda signature: accepts(signature.forward),
    shared_memory=lambda signature: 227 * 1024,
    examples=examples,
)
