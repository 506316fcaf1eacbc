import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv2 import Config, Error
from dsv2.bench.layer import long_prefill
from dsv2.bench.routes import RouteTiming, chosen_routes, fit_table, measure_routes
from dsv2.cli import main
from dsv2.presets import PRESETS
from dsv2_kernels.routing import RoutePolicy, RouteRow, RouteTable, choose_route
from dsv2_platforms import describe
from tests.checkpoints import CHECKPOINTS
from tests.recorded import DEVICES

H100 = DEVICES["H100"]
TINY = CHECKPOINTS / "v3.2" / "config.json"


def test_the_threshold_is_where_the_worst_slowdown_is_least():
    masked = {(256, 4096): 2, (512, 3000): 0.7, (512, 4096): 1.1, (1024, 4096): 0.5, (512, 4097): 0.9, (512, 8192): 1.5}
    timings = [RouteTiming(16, *point, masked=time, mqa=1) for point, time in masked.items()]
    table = fit_table(timings, H100)
    assert table == RouteTable((RouteRow("cuda sm 9.0", 16, (None, 512, None, None, None)),))
    slowdowns = [slowdown for _, _, slowdown in chosen_routes(table, timings, H100)]
    assert slowdowns == pytest.approx([1, 1, 1.1, 1, 1 / 0.9, 1])


@given(
    st.lists(st.tuples(st.sampled_from([16, 32]), st.integers(1, 2049), st.integers(2049, 40000), st.floats(0.2, 5)))
)
def test_the_routes_reported_are_those_that_the_rule_takes(points):
    timings = [RouteTiming(*point, mqa=1) for point in points]
    table = fit_table(timings, H100)
    fixed = {"policy": RoutePolicy(table), "device": H100, "topk": 2048, "mask_shape": (1, 1, 0)}
    for timing, route, _ in chosen_routes(table, timings, H100):
        point = {"heads": timing.heads, "query_len": timing.query_len, "sequence_len": timing.sequence_len}
        assert choose_route(**fixed, **point, masked_registered=True).route is route


@pytest.mark.slow
def test_measuring_writes_a_file_that_a_model_accepts(tmp_path):
    path, grid = tmp_path / "routes.json", {"heads": [2], "query_lens": [32], "sequence_lens": [8, 32, 128]}
    table, timings = measure_routes(path, **grid, config=Config.from_file(TINY))
    assert [(timing.query_len, timing.sequence_len) for timing in timings] == [(32, 32), (32, 128)]
    assert RoutePolicy.parse(path).table == table
    assert table.row(describe(), 2) is not None


def test_a_model_with_no_indexer_has_no_routes_to_measure():
    with pytest.raises(Error, match="no indexer"):
        measure_routes(config=PRESETS["v2-lite"])


@pytest.mark.slow
def test_a_longer_prefill_needs_no_more_workspace(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["bench", "layer", "-m", str(TINY), "--chunk=256", "--length=1024", "--length=4096", "--json"])
    assert not ended.value.code
    short, long = json.loads(capsys.readouterr().out)["prefills"]
    assert long["routes"] == ["mqa"] * 16
    assert 0 < long["workspace_bytes"] < 1.1 * short["workspace_bytes"]


def test_a_length_that_is_no_whole_number_of_chunks_is_refused():
    with pytest.raises(Error, match="multiple of the chunk"):
        long_prefill(1000)
