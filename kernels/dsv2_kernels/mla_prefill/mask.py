"""The packed bit mask of a sparse prefill: key j of a sequence is bit j % 32 of word j // 32."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from dsv2_kernels.mla_prefill.spans import Spans, locate_rows
from dsv2_platforms import Error


def mask_shape(batch: int, queries: int, keys: int) -> tuple[int, int, int]:
    """The mask's shape for sequences of at most `queries` new tokens, with at most `keys` keys in one pass."""
    padded = 128 if queries <= 128 else -(-queries // 256) * 256
    return batch, padded, -(-max(queries, keys) // 32)


def check_mask_covers(mask: Int32[Array, "batch padded words"], spans: Spans) -> None:
    """Under `jit` the spans may not be known. Kernels then differ in what they take to lie past the mask's edge."""
    if any(isinstance(field, jax.core.Tracer) for field in spans):
        return
    _, lens, _, key_lens, offsets = (np.asarray(field, np.int64) for field in spans)
    queries, keys = lens.max(), np.minimum(key_lens, lens + offsets).max(where=lens > 0, initial=0)
    if queries > mask.shape[1] or keys > 32 * mask.shape[2]:
        raise Error(f"the spans need {queries} queries and {keys} keys, which a mask of {list(mask.shape)} lacks")


def pack_mask(
    indices: Int32[Array, "tokens k"], spans: Spans, first_keys: Int32[Array, " batch"], *, queries: int, keys: int
) -> Int32[Array, "batch padded words"]:
    """The mask that lets each query see the keys that `indices` names.

    Args:
        indices: [tokens, k], as from `index_topk`: positions in the query's sequence, distinct within a row, or -1.
        spans: those of the `mla_prefill` call.
        first_keys: [batch], the position at which each sequence's key span begins. Positions outside it are left out.
        queries, keys: static bounds on one sequence's numbers of queries and of keys in that call.

    Returns:
        int32 [batch, padded queries, words]. Bit `j % 32` of `[b, i, j // 32]` lets query i of sequence b see key j of
        its span.
    """
    batch, padded, words = mask_shape(len(first_keys), queries, keys)
    sequence, position, _, _ = locate_rows(spans, len(indices))
    key = indices - jnp.asarray(first_keys)[sequence, None]
    live = position < jnp.asarray(spans.query_lens)[sequence]
    key_len = jnp.where(live, jnp.asarray(spans.key_lens)[sequence], 0)
    wanted = (indices >= 0) & (key >= 0) & (key < key_len[:, None])
    size = batch * padded * words
    word = jnp.where(wanted, (sequence * padded + position)[:, None] * words + (key >> 5), size)
    # XLA has no scatter that ORs, but distinct bits add without carrying.
    return jnp.zeros(size, jnp.int32).at[word].add(1 << (key & 31), mode="drop").reshape(batch, padded, words)
