"""The indexer on tensor cores, with a bounded workspace; see cuda.cu."""

from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from dsv2_kernels.cuda import AMPERE_OR_LATER
from dsv2_kernels.index_topk.reference import Signature
from dsv2_platforms import Candidate, CustomCall, Target

_WORKSPACE_BYTES = 256 << 20
_MOST_ROWS = 2048  # More at a time would not keep a card any busier.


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
    rows = max(min(len(q), _MOST_ROWS, _WORKSPACE_BYTES // (4 * positions)), 1)
    results = (
        jax.ShapeDtypeStruct((len(q), signature.k), jnp.int32),
        jax.ShapeDtypeStruct((rows, positions), jnp.uint32),
    )
    call = jax.ffi.ffi_call(target.ffi("IndexTopk"), results)
    return call(q, weights, key_pages, page_table, query_lens, context_lens)[0]


def _accepts(signature: Signature) -> str | None:
    if signature.dtype != "bfloat16":
        return f"it needs bfloat16, not {signature.dtype}"
    if signature.heads not in (32, 64) or signature.head_dim != 128:
        return f"it needs 32 or 64 heads of width 128, not {signature.heads} of width {signature.head_dim}"
    if signature.page_size % 64:
        return f"it needs a page size that is a multiple of 64, not {signature.page_size}"
    return None


CUDA = Candidate(
    "cuda",
    _run,
    AMPERE_OR_LATER,
    _accepts,
    shared_memory=lambda signature: 64 << 10,
    custom_call=CustomCall(Path(__file__).with_suffix(".cu"), ("IndexTopk",)),
)
