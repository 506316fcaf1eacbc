import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsv2_kernels import masked_mha_workspace_fits
from dsv2_kernels.routing import (
    Route,
    RoutePolicy,
    RouteRow,
    RouteTable,
    choose_route,
    may_fuse_output_quantisation,
    rule,
)
from dsv2_kernels.routing.estimate import V3_WIDTHS, masked_should_win
from dsv2_kernels.routing.table import device_key
from dsv2_platforms import Error
from dsv2_platforms.devices import acting_as
from tests.recorded import DEVICES

BOUNDS = (2048, 4096, 8192, 16384, 32768)
# The thresholds that vLLM measured on Blackwell, by heads per device, for FlashMLA and then FlashInfer.
VLLM = [
    (128, (1536, 4096, None, None, None)),
    (64, (512, 1024, 4096, None, None)),
    (32, (512, 1024, 1536, 8192, None)),
    (16, (512, 512, 1024, 2048, 16384)),
    (16, (512, 1024, 1024, 2048, 32768)),
]
TABLE = RouteTable(tuple(RouteRow("cuda sm 10.0", *row) for row in VLLM[:4]))
TOO_LARGE = (2, 32768, 0)


@pytest.fixture(autouse=True)
def fresh_warning():
    rule._warn_that_the_mask_is_too_large.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def choose(query_len=4096, sequence_len=4096, *, force=None, table=TABLE, **changes):
    usual = {
        "device": DEVICES["B200"],
        "heads": 16,
        "topk": 2048,
        "mask_shape": (1, 4096, 0),
        "masked_registered": True,
    }
    policy = RoutePolicy(table, force)
    return choose_route(policy=policy, query_len=query_len, sequence_len=sequence_len, **usual | changes)


@pytest.mark.parametrize(("heads", "thresholds"), VLLM)
def test_every_edge_of_the_table(heads, thresholds):
    table = RouteTable((RouteRow("cuda sm 10.0", heads, thresholds),))

    def route(query_len, sequence_len):
        return choose(query_len, sequence_len, table=table, heads=heads, topk=64).route

    for below, bound, least in zip((64, *BOUNDS), BOUNDS, thresholds, strict=False):
        for sequence_len in (below + 1, bound):
            if least is None:
                assert route(sequence_len, sequence_len) is Route.MQA
            else:
                assert (route(least - 1, sequence_len), route(least, sequence_len)) == (Route.MQA, Route.MASKED)
    assert route(32769, 32769) is Route.MQA


def test_an_unknown_row_means_never():
    assert choose().route is Route.MASKED
    assert choose(heads=8) == (Route.MQA, "the table has no row for 8 heads on cuda sm 10.0")
    for name in DEVICES.keys() - {"B200"}:
        assert choose(device=DEVICES[name]).route is Route.MQA


@pytest.mark.parametrize("heads", [128, 64, 32, 16])
def test_the_shipped_table_has_hoppers_rows(heads):
    hopper = {"table": None, "device": DEVICES["H100"], "heads": heads}
    assert choose(4096, 4096, **hopper).route is Route.MASKED
    assert choose(256, 32768, **hopper).route is Route.MQA


@pytest.mark.parametrize("card", ["A100", "L4", "B200", "RTX 5090", "GB10"])
def test_a_card_with_no_table_gets_an_estimate_that_says_so(card):
    taken = [
        choose(*lengths, table=None, device=DEVICES[card]) for lengths in [(4096, 4096), (256, 4096), (4096, 32768)]
    ]
    assert [each.route for each in taken] == [Route.MASKED, Route.MQA, Route.MQA]
    assert all("estimate" in each.reason and "dsv2 bench routes" in each.reason for each in taken)
    assert choose(table=None, device=DEVICES["T4"]).route is Route.MQA


@given(st.integers(1, 20_000), st.integers(0, 20_000), st.integers(1, 4096))
def test_the_estimate_counts_each_querys_keys(queries, context, topk):
    keys = np.arange(context, context + queries) + 0.5
    masked = 320 * keys.sum() + 512 * 256 * (context + queries)
    gathered = 1088 * np.minimum(keys, topk).sum() + 512 * 256 * queries
    wins = queries >= 2048 and masked <= gathered
    assert masked_should_win(V3_WIDTHS, topk, queries, context + queries) == wins


def test_a_table_measured_while_acting_as_another_card_does_not_speak_for_that_card():
    assert device_key(acting_as(DEVICES["H100"], "8.9")) not in map(device_key, DEVICES.values())


def test_rows_follow_the_sm_version_and_not_the_name():
    assert choose(device=replace(DEVICES["B200"], name="NVIDIA GB200")).route is Route.MASKED


def test_dense_up_to_the_top_k_and_no_further():
    assert choose(1, 2048, masked_registered=False, mask_shape=TOO_LARGE).route is Route.DENSE
    assert choose(1, 2049).route is Route.MQA


def test_forced_mqa_comes_before_everything():
    assert choose(8, 8, force=Route.MQA) == choose(force=Route.MQA) == (Route.MQA, "mqa is forced")


def test_forced_masked_needs_no_row():
    assert choose(8, 8, force=Route.MASKED).route is choose(8, 10**5, force=Route.MASKED, heads=3).route is Route.MASKED


def test_forced_dense_is_refused_where_it_would_be_wrong():
    assert choose(2048, 2048, force=Route.DENSE).route is Route.DENSE
    with pytest.raises(Error, match=r"2,049 tokens.*top 2,048"):
        choose(1, 2049, force=Route.DENSE)


@pytest.mark.parametrize("force", [None, Route.MASKED])
def test_masked_needs_a_registered_kernel(force):
    assert choose(force=force, masked_registered=False) == (Route.MQA, "no masked kernel is registered")


@pytest.mark.parametrize("force", [None, Route.MASKED])
def test_a_mask_too_large_gives_mqa_and_one_warning(force):
    with pytest.warns(RuntimeWarning, match="128 MiB") as seen:
        choices = [choose(length, length, force=force, mask_shape=TOO_LARGE) for length in (4096, 8192)]
    assert len(seen) == 1
    assert all(route is Route.MQA and "128 MiB" in reason for route, reason in choices)


@pytest.mark.parametrize("other", [{"query_len": 8}, {"heads": 3}, {"masked_registered": False}, {"force": Route.MQA}])
def test_no_warning_if_more_than_the_masks_size_stood_in_the_way(other):
    assert "MiB" not in choose(mask_shape=TOO_LARGE, **other).reason


@pytest.mark.parametrize(
    ("fits", "too_large"),
    [
        ((1, 32768, 0), (1, 32769, 0)),
        ((1, 32768, 32768), (1, 32768, 32769)),
        ((1, 32768, 0), (2, 32768, 0)),
        ((4, 16384, 0), (5, 16384, 0)),
        ((128, 128, 65536), (129, 1, 65536)),  # Up to 128 queries are padded to 128,
        ((65, 128, 65536), (65, 129, 65536)),  # and more to a multiple of 256.
        ((64, 256, 65536), (33, 257, 65536)),
        ((1, 16384, 163840), (1, 16385, 163840)),  # Context comes in chunks of 65,536.
    ],
)
def test_every_edge_of_the_bound(fits, too_large):
    assert masked_mha_workspace_fits(*fits)
    assert not masked_mha_workspace_fits(*too_large)


@given(
    st.tuples(st.integers(1, 8), st.integers(1, 40000), st.integers(0, 65536)),
    st.integers(1, 40000),
    st.sampled_from([None, Route.MASKED, Route.MQA]),
)
def test_no_choice_is_wrong_or_over_the_bound(shape, sequence_len, force):
    batch, queries, context = shape
    with warnings.catch_warnings(action="ignore"):
        route, _ = choose(min(queries, sequence_len), sequence_len, force=force, mask_shape=shape)
    assert route is not Route.DENSE or sequence_len <= 2048
    assert route is not Route.MASKED or batch * queries * max(queries, context) <= 8 * 128 * 2**20


@pytest.mark.parametrize(
    ("topk", "sequence_len", "fused"), [(None, 10**5, True), (2048, 2048, True), (2048, 2049, False)]
)
def test_quantisation_is_fused_only_with_no_context_and_no_sparsity(topk, sequence_len, fused):
    assert may_fuse_output_quantisation(has_context=False, topk=topk, sequence_len=sequence_len) is fused
    assert not may_fuse_output_quantisation(has_context=True, topk=topk, sequence_len=sequence_len)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_survives_its_file_in_any_encoding(tmp_path, encoding):
    TABLE.to_file(path := tmp_path / "routes.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert RoutePolicy.parse(path) == RoutePolicy.parse(str(path)) == RoutePolicy.parse(TABLE) == RoutePolicy(TABLE)


def table_text(*changes, version=1):
    row = {"device": "cpu", "heads": 8, "least_query_len": {"4096": 512}}
    return json.dumps({"version": version, "rows": [row | change for change in changes]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", 'no list of "rows"'),
        (" " * 2**20 + "{}", "larger than"),
        (table_text({}, version=2), "version is 2"),
        (table_text({}, {}), "2 rows for 8 heads on cpu"),
        (table_text({}, {"heads": "8"}), "row 2: heads must be"),
        (table_text({"device": None}), "device must be"),
        (table_text({"least_query_len": [1]}), 'no "least_query_len"'),
        (table_text({"least_query_len": {"5000": 1}}), "'5000' is not one of"),
        (table_text({"least_query_len": {"4096": 0}}), "positive integer or null, not 0"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, cause):
    (path := tmp_path / "routes.json").write_text(text)
    with pytest.raises(Error, match=f"routes.json is not a route table: .*{cause}"):
        RoutePolicy.parse(path)


def test_routes_are_parsed_by_name_and_anything_else_is_refused(tmp_path):
    assert [RoutePolicy.parse(name).force for name in (None, "dense", "masked", "mqa")] == [None, *Route]
    for wrong in ("gather", "", 3, tmp_path / "absent.json"):
        with pytest.raises(Error, match="dense, masked, mqa or a route table's file"):
            RoutePolicy.parse(wrong)
    with pytest.raises(Error, match="cannot read"):
        RoutePolicy.parse(tmp_path)
    with pytest.raises(Error, match="cannot write"):
        TABLE.to_file(tmp_path / "absent" / "routes.json")
