"""The indexer of a sparse model: which k positions each query attends to."""

from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv2_kernels.index_topk import xla
from dsv2_kernels.index_topk.reference import Signature, compare, examples, reference
from dsv2_platforms import Candidate, Operation

OPERATION = Operation[Signature](
    "index_topk",
    reference=reference,
    examples=examples,
    signatures=(Signature("bfloat16", 64, 128, 2048), Signature("bfloat16", 32, 128, 2048)),
    candidates=(Candidate("xla", xla.run),),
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

    The sequences' queries lie back to back. Query i of sequence b chooses among positions 0 to `context_lens[b] + i`,
    whose keys are all in `key_pages` already. The order within a row is free, a tie goes to the earlier position, and
    unused slots and rows hold -1. No gradient flows through a choice.
    """
    signature = Signature(q.dtype.name, q.shape[1], q.shape[2], k, key_pages.shape[1])
    return OPERATION(signature, *lax.stop_gradient((q, weights, key_pages)), page_table, query_lens, context_lens)
