"""Times a sparse prefill's two routes as the model runs them, and makes a device's rows of the route table."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dsv2.bench.layer import AttentionLayer, compile_prefill, prefill_step
from dsv2.bench.measure import normal, seconds
from dsv2.config import Config
from dsv2.model import PrefillPlan
from dsv2.presets import PRESETS
from dsv2_kernels.routing import Route, RouteRow, RouteTable, masked_mha_workspace_fits
from dsv2_kernels.routing.table import SEQUENCE_BUCKETS, device_key
from dsv2_platforms import Device, Error, describe

HEADS = (128, 64, 32, 16)
QUERY_LENS = (256, 1024, 2048, 4096, 8192, 16384)
SEQUENCE_LENS = (3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768)  # Each bucket's middle and its end.
_CONTEXT_CHUNK = 4096  # Or the query length if that is more, as in the engine.
_QUICKLY = partial(seconds, budget=0.005)


@dataclass(frozen=True)
class RouteTiming:
    """Seconds for one layer's attention over the last `query_len` tokens of one sequence, given their top k."""

    heads: int
    query_len: int
    sequence_len: int
    masked: float  # With the expansion of keys and values, the masks and the merges.
    mqa: float  # With the absorption and the values' up-projection.

    def slowdown(self, route: Route) -> float:
        """That route's time over the faster one's."""
        return (self.masked if route is Route.MASKED else self.mqa) / min(self.masked, self.mqa)

    def route_from(self, least_query_len: int | None) -> Route:
        return Route.MASKED if least_query_len is not None and self.query_len >= least_query_len else Route.MQA


def measure_routes(
    path: str | Path | None = None,
    *,
    heads: Iterable[int] = HEADS,
    query_lens: Sequence[int] = QUERY_LENS,
    sequence_lens: Sequence[int] = SEQUENCE_LENS,
    config: Config = PRESETS["v3.2"],
) -> tuple[RouteTable, list[RouteTiming]]:
    """The default device's rows, also written to `path` if given, and the timings behind them."""
    timings = [timing for count in heads for timing in time_routes(config, count, query_lens, sequence_lens)]
    table = fit_table(timings, describe())
    if path is not None:
        table.to_file(path)
    return table, timings


def chosen_routes(
    table: RouteTable, timings: Iterable[RouteTiming], device: Device
) -> list[tuple[RouteTiming, Route, float]]:
    """For each timing, the route that the table gives, and its time over the faster route's."""
    routes = [(t, t.route_from(table.least_query_len(device, t.heads, t.sequence_len))) for t in timings]
    return [(timing, route, timing.slowdown(route)) for timing, route in routes]


def fit_table(timings: Iterable[RouteTiming], device: Device) -> RouteTable:
    """In each bucket, the threshold whose worst slowdown is the least; an unmeasured bucket gets "never"."""

    def threshold(bucket: list[RouteTiming]) -> int | None:
        def slowdowns(least: int | None) -> list[float]:
            return sorted((timing.slowdown(timing.route_from(least)) for timing in bucket), reverse=True)

        return min([None, *sorted({timing.query_len for timing in bucket})], key=slowdowns)

    rows = []
    for heads, group in groupby(sorted(timings, key=lambda t: -t.heads), key=lambda t: t.heads):
        ours, bounds = list(group), zip((0, *SEQUENCE_BUCKETS), SEQUENCE_BUCKETS, strict=False)
        least = (threshold([t for t in ours if low < t.sequence_len <= high]) for low, high in bounds)
        rows.append(RouteRow(device_key(device), heads, tuple(least)))
    return RouteTable(tuple(rows))


def time_routes(
    config: Config,
    heads: int,
    query_lens: Sequence[int],
    sequence_lens: Sequence[int],
    clock: Callable[[Callable[[], object]], float] = _QUICKLY,
) -> list[RouteTiming]:
    """Both routes wherever the rule would ask the table. Lengths are data, so a query length costs three programs."""
    if config.indexer is None:
        raise Error(f"{config.model_type} has no indexer, so it has no routes to choose between")
    topk = config.indexer.topk
    points = [
        (query_len, sequence_len)
        for query_len in query_lens
        for sequence_len in sequence_lens
        if max(query_len, topk + 1) <= sequence_len and masked_mha_workspace_fits(1, query_len, _CONTEXT_CHUNK)
    ]
    # Both routes share the indexer and the projections in and out. A narrow model leaves next to nothing of them.
    narrow = replace(config, num_attention_heads=heads, hidden_size=128, q_lora_rank=None, indexer=None)
    layer = AttentionLayer(narrow, max(sequence_lens))

    def arguments(route: Route, query_len: int, sequence_len: int) -> tuple:
        context = sequence_len - query_len
        chunk = max(_CONTEXT_CHUNK, query_len) if context and route is Route.MASKED else 0
        step = prefill_step(PrefillPlan(route, query_len, chunk), context, layer.page_table)
        return normal(query_len, narrow.hidden_size), step, _scattered(context, query_len, topk)

    programs = {}
    with ThreadPoolExecutor() as pool:
        for point in points:
            for route in (Route.MASKED, Route.MQA):
                x, step, top_k = arguments(route, *point)
                if step.plan not in programs:
                    programs[step.plan] = pool.submit(compile_prefill, layer.lower(x, step, top_k))

    def time(route: Route, point: tuple[int, int]) -> float:
        x, step, top_k = arguments(route, *point)
        return clock(partial(layer.run, programs[step.plan].result(), x, step, top_k))

    return [RouteTiming(heads, *point, time(Route.MASKED, point), time(Route.MQA, point)) for point in points]


@jax.jit(static_argnums=(1, 2))
def _scattered(context: int, queries: int, k: int) -> jax.Array:
    """For each query, one random position from each of k equal stretches of its past: the mask has no empty tile."""
    past, slot = context + jnp.arange(1, queries + 1)[:, None], np.arange(k)
    low, high = slot * past // k, (slot + 1) * past // k
    return jnp.where(high > low, jax.random.randint(jax.random.key(0, impl="rbg"), low.shape, low, high), -1)
