"""The default for a card on which the routes have not been timed: count their arithmetic.

That is cautious. Of the kernels that such a card gets, the gathering one does its arithmetic at the lower rate.
"""

from typing import NamedTuple

# With fewer queries, a step's time goes to moving keys, and the arithmetic says little about it.
LEAST_QUERIES = 2048


class Widths(NamedTuple):
    nope: int
    rope: int
    value: int
    latent: int


V3_WIDTHS = Widths(nope=128, rope=64, value=128, latent=512)


def masked_should_win(widths: Widths, topk: int, query_len: int, sequence_len: int) -> bool:
    """Compares one head's multiplications for the last `query_len` tokens of a sequence."""

    def pairs(most_keys: int) -> float:
        """Of a query and a key, when each query sees its past but at most that many keys."""
        ends = sequence_len, sequence_len - query_len
        all_queries, earlier = (min(end, most_keys) * (end - min(end, most_keys) / 2) for end in ends)
        return all_queries - earlier

    projection = widths.latent * (widths.nope + widths.value)  # To expand a key and a value, or to absorb a query.
    masked = pairs(sequence_len) * (widths.nope + widths.rope + widths.value) + sequence_len * projection
    gathered = pairs(topk) * (2 * widths.latent + widths.rope) + query_len * projection
    return query_len >= LEAST_QUERIES and masked <= gathered
