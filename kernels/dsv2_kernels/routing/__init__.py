"""Routing a sparse prefill: the rule, its table and the bound on the mask."""

from dsv2_kernels.routing.rule import (
    MAX_CONTEXT_CHUNK,
    Route,
    RouteChoice,
    RoutePolicy,
    choose_route,
    masked_mha_workspace_fits,
    may_fuse_output_quantisation,
)
from dsv2_kernels.routing.table import RouteRow, RouteTable

__all__ = [
    "MAX_CONTEXT_CHUNK",
    "Route",
    "RouteChoice",
    "RoutePolicy",
    "RouteRow",
    "RouteTable",
    "choose_route",
    "masked_mha_workspace_fits",
    "may_fuse_output_quantisation",
]
