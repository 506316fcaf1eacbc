"""The indexer on tensor cores, with a bounded workspace; see cuda.cu."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32

from dsv2_kernels.cuda import AMPERE_OR_LATER, custom_call, dtype_flags, handler, needs_16_bits, sms
from dsv2_kernels.index_topk.reference import Signature, example, examples
from dsv2_platforms import Candidate, Target

_WORKSPACE_BYTES = 256 << 20
_ROWS_PER_SM = 16  # More at a time would not keep a card any busier.
_SHARED_MEMORY = 64 << 10
_STAGE_KEYS = 64
_HEAD_DIM = 128


def _run(
    target: Target,
    signature: Signature,
    q: Float[Array, "T H D"],
    weights: Float32[Array, "T H"],
    key_pages: Float[Array, "pages page_size D"],
    page_table: Int32[Array, "B P"],
    query_lens: Int32[Array, " B"],
    context_lens: Int32[Array, " B"],
) -> Int32[Array, "T k"]:
    positions = page_table.shape[1] * signature.page_size
    rows = max(min(len(q), _ROWS_PER_SM * sms(target), _WORKSPACE_BYTES // (4 * positions)), 1)
    results = (
        jax.ShapeDtypeStruct((len(q), signature.k), jnp.int32),
        jax.ShapeDtypeStruct((rows, positions), jnp.uint32),
    )
    call = handler(target, "IndexTopk", results)
    arrays = q, weights, key_pages, page_table, query_lens, context_lens
    return call(*arrays, decoding=len(q) <= len(page_table), sms=np.int32(sms(target)))[0]


def _accepts(signature: Signature) -> str | None:
    if reason := needs_16_bits(signature.dtype):
        return reason
    if signature.heads not in (32, 64) or signature.head_dim != _HEAD_DIM:
        return f"it needs 32 or 64 heads of width {_HEAD_DIM}, not {signature.heads} of width {signature.head_dim}"
    if signature.page_size % _STAGE_KEYS:
        return f"it needs a page size that is a multiple of {_STAGE_KEYS}, not {signature.page_size}"
    return None


def _examples(signature: Signature) -> list[tuple[np.ndarray, ...]]:
    """Also a row for each of more sequences than a warp has lanes, and more rows than few SMs take at a time."""
    k, rng = signature.k, np.random.default_rng(1)
    return [
        *examples(signature),
        example(signature, rng, 40, [1] * 39 + [0], [max(k - 7, 0) + 7 * sequence for sequence in range(40)]),
        example(signature, rng, 70, [69], [k + 200]),
    ]


CUDA = Candidate(
    "cuda",
    _run,
    AMPERE_OR_LATER,
    _accepts,
    shared_memory=lambda signature: _SHARED_MEMORY,
    custom_call=custom_call(
        Path(__file__).with_suffix(".cu"),
        "IndexTopk",
        SHARED_MEMORY=_SHARED_MEMORY,
        STAGE_KEYS=_STAGE_KEYS,
        HEAD_DIM=_HEAD_DIM,
    ),
    examples=_examples,
    flags=dtype_flags,
)
