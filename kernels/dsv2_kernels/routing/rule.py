"""Which attention serves a sparse model's prefill. Decode always gathers."""

import math
import warnings
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dsv2_kernels.cuda import AMPERE_OR_LATER
from dsv2_kernels.mla_prefill import mask
from dsv2_kernels.routing.estimate import V3_WIDTHS, Widths, masked_should_win
from dsv2_kernels.routing.table import RouteTable, device_key, shipped_table
from dsv2_platforms import Device, Error

MAX_MASK_BYTES = 128 << 20
MAX_CONTEXT_CHUNK = 65536


class Route(StrEnum):
    DENSE = "dense"  # Per-head attention with no mask: right only while the top k is the whole sequence.
    MASKED = "masked"  # Per-head attention over every key, with a bit mask of the top k.
    MQA = "mqa"  # Absorbed attention over each query's k gathered cache rows.


class RouteChoice(NamedTuple):
    route: Route
    reason: str


@dataclass(frozen=True)
class RoutePolicy:
    """The user's say: a table in place of the shipped one, or a route to take wherever it can be taken."""

    table: RouteTable | None = None
    force: Route | None = None

    @classmethod
    def parse(cls, route: "str | Path | RouteTable | RoutePolicy | None") -> "RoutePolicy":
        """From a route's name or a table's file."""
        match route:
            case None:
                return cls()
            case RoutePolicy():
                return route
            case RouteTable():
                return cls(table=route)
            case str() if route in Route:
                return cls(force=Route(route))
            case str() | Path() if route and Path(route).exists():
                return cls(table=RouteTable.from_file(route))
        raise Error(f"route must be {', '.join(Route)} or a route table's file, and {str(route)!r} is none of them")


def masked_mha_workspace_fits(batch: int, query_len: int, context_len: int) -> bool:
    """Whether the bit mask for that many sequences, new tokens and cached tokens takes at most 128 MiB.

    Cached context is expanded at most 65,536 rows at a time, so a longer one needs no larger mask.
    """
    return 4 * math.prod(mask.mask_shape(batch, query_len, min(context_len, MAX_CONTEXT_CHUNK))) <= MAX_MASK_BYTES


def may_fuse_output_quantisation(*, has_context: bool, topk: int | None, sequence_len: int) -> bool:
    """Whether the prefill kernel may write quantised output: nothing is merged afterwards, and the step is not sparse.

    `topk` is None for a model with no indexer. Otherwise quantise after the merge, which gives the same result.
    """
    return not has_context and (topk is None or sequence_len <= topk)


def choose_route(
    *,
    policy: RoutePolicy,
    device: Device,
    heads: int,
    topk: int,
    query_len: int,
    sequence_len: int,
    mask_shape: tuple[int, int, int],
    masked_registered: bool,
    widths: Widths = V3_WIDTHS,
) -> RouteChoice:
    """The route for one prefill step, and why. The answer depends on the arguments alone.

    `heads` are those on one device, and the two lengths are the batch's real maxima. `mask_shape` is the (batch, query
    length, context chunk) that the mask would be allocated for, after bucketing. `widths` matter only on an NVIDIA card
    for which no table was measured.
    """
    if policy.force == Route.MQA:
        return RouteChoice(Route.MQA, "mqa is forced")
    if sequence_len <= topk and policy.force != Route.MASKED:
        return RouteChoice(Route.DENSE, f"all {sequence_len:,} tokens are within the top {topk:,}")
    if policy.force == Route.DENSE:
        raise Error(
            f"the dense route would be wrong for a sequence of {sequence_len:,} tokens, because this model attends to "
            f"its top {topk:,} only: force masked or mqa, or force no route"
        )
    if not masked_registered:
        return RouteChoice(Route.MQA, "no masked kernel is registered")

    if policy.force == Route.MASKED:
        reason = "masked is forced"
    elif policy.table is None and _is_unmeasured_card(device):
        estimate = f"by an estimate: no table was measured on {device_key(device)} (`dsv2 bench routes` makes one)"
        if not masked_should_win(widths, topk, query_len, sequence_len):
            return RouteChoice(Route.MQA, f"masked is not clearly faster, {estimate}")
        reason = f"masked wins {estimate}"
    else:
        table = policy.table or shipped_table()
        if table.row(device, heads) is None:
            return RouteChoice(Route.MQA, f"the table has no row for {heads} heads on {device_key(device)}")
        least = table.least_query_len(device, heads, sequence_len)
        if least is None:
            return RouteChoice(Route.MQA, f"masked never wins in a sequence of {sequence_len:,} tokens")
        reason = f"masked wins from {least:,} queries on in a sequence of {sequence_len:,} tokens"
        if query_len < least:
            return RouteChoice(Route.MQA, f"{reason}, and there are {query_len:,}")

    if not masked_mha_workspace_fits(*mask_shape):
        _warn_that_the_mask_is_too_large()
        return RouteChoice(Route.MQA, f"{reason}, but its mask would take more than {MAX_MASK_BYTES >> 20} MiB")
    return RouteChoice(Route.MASKED, reason)


def _is_unmeasured_card(device: Device) -> bool:
    """Whether it gets our kernels for both routes, and has no row in the shipped table."""
    return not AMPERE_OR_LATER.refusal(device) and all(row.device != device_key(device) for row in shipped_table().rows)


@cache
def _warn_that_the_mask_is_too_large() -> None:
    warnings.warn(
        f"A sparse prefill takes the mqa route only because the masked route's mask would exceed "
        f"{MAX_MASK_BYTES >> 20} MiB. Fewer sequences or fewer tokens in a step would fit.",
        RuntimeWarning,
        stacklevel=3,
    )
