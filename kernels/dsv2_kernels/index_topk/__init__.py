"""The indexer of a sparse model: which k positions each query attends to."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv2_kernels.index_topk import xla
from dsv2_kernels.index_topk.cuda import CUDA
from dsv2_kernels.index_topk.reference import Signature, compare, examples, reference
from dsv2_platforms import Candidate, Error, Operation

OPERATION = Operation[Signature](
    "index_topk",
    reference=reference,
    examples=examples,
    signatures=(
        Signature("bfloat16", 64, 128, 2048),
        Signature("bfloat16", 32, 128, 2048),
        Signature("float16", 32, 128, 256),
    ),
    candidates=(CUDA, Candidate("xla", xla.run)),
    compare=compare,
)


def index_topk(
    q: Float[Array, "T H D"],
    weights: Float32[Array, "T H"],
    key_pages: Float[Array, "pages page_size D"],
    page_table: Int32[Array, "B P"],
    query_lens: Int32[Array, " B"],
    context_lens: Int32[Array, " B"],
    *,
    k: int,
) -> Int32[Array, "T k"]:
    """For each query, the k positions of its sequence with the largest sum over heads of weight * relu(q . key).

    Query i of sequence b chooses among positions 0 to `context_lens[b] + i`, whose keys are all in `key_pages` already.
    A tie goes to the earlier position. No gradient flows through a choice.

    Args:
        q: [tokens, heads, width]. The sequences' queries lie back to back from row 0, and padding follows them.
        weights: [tokens, heads], read as float32.
        key_pages: [pages, page_size, width] in q's dtype: one key a token, for all heads.
        page_table: [batch, table]. Position p of sequence b is row `p % page_size` of page
            `page_table[b, p // page_size]`.
        query_lens: [batch], how many rows of q each sequence has.
        context_lens: [batch], how many of its tokens come before those.

    Returns:
        int32 [tokens, k]: positions in the query's own sequence, in any order. Unused places and padding hold -1.
    """
    if not (q.ndim == key_pages.ndim == 3 and q.shape == (*weights.shape, key_pages.shape[2]) and q.size):
        raise Error(
            "index_topk needs non-empty q [T, H, D], weights [T, H] and key_pages [pages, page_size, D], "
            f"not {list(q.shape)}, {list(weights.shape)} and {list(key_pages.shape)}"
        )
    if q.dtype != key_pages.dtype:
        raise Error(f"q is {q.dtype} but key_pages is {key_pages.dtype}")
    table, new, cached = (jnp.asarray(x, jnp.int32) for x in (page_table, query_lens, context_lens))
    if not (table.ndim == 2 and table.size and new.shape == cached.shape == (len(table),)):
        raise Error(
            "index_topk needs a non-empty page_table [B, P], query_lens [B] and context_lens [B], "
            f"not {list(table.shape)}, {list(new.shape)} and {list(cached.shape)}"
        )
    if k < 1:
        raise Error(f"k must be positive, not {k}")
    signature = Signature(q.dtype.name, q.shape[1], q.shape[2], k, key_pages.shape[1])
    return OPERATION(signature, *lax.stop_gradient((q, weights.astype(jnp.float32), key_pages)), table, new, cached)
