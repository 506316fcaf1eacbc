import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2 import Config
from dsv2.presets import PRESETS
from tests.checkpoints import CHECKPOINTS

YARN = {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 0.707, "mscale_all_dim": 0.707}
PUBLISHED = {
    "v2-lite": "DeepSeek-V2-Lite",
    "v2": "DeepSeek-V2",
    "v3": "DeepSeek-V3",
    "v3.2": "DeepSeek-V3.2",
    "kimi-k2": "Kimi-K2-Instruct",
    "moonlight": "Moonlight-16B-A3B",
    "glm-4.7-flash": "GLM-4.7-Flash",
    "glm-5": "GLM-5",
    "glm-5.2": "GLM-5.2",
}


def values(name="v2", **changes):
    return json.loads((CHECKPOINTS / name / "config.json").read_text()) | changes


def read(name="v2", **changes):
    return Config.from_dict(values(name, **changes))


@pytest.mark.published
def test_the_presets_are_the_published_configs(published):
    assert {
        name: Config.from_file(published / "configs" / f"{file}.json") for name, file in PUBLISHED.items()
    } == PRESETS
    with pytest.raises(dsv2.Error, match=r"MiniCPM3-4B\.json: model_type 'minicpm3' is not supported"):
        Config.from_file(published / "configs" / "MiniCPM3-4B.json")


@pytest.mark.parametrize("config", PRESETS.values(), ids=PRESETS)
def test_a_config_survives_json(config):
    again = Config.from_dict(json.loads(json.dumps(config.to_dict())))
    assert again == config
    assert hash(again) == hash(config)


def test_presets_by_name():
    assert Config.preset("v3.2").indexer.topk == 2048
    with pytest.raises(dsv2.Error, match=r"no preset 'v4'.*v2-lite, v2, v3"):
        Config.preset("v4")


def test_yarn_scales_the_softmax():
    assert PRESETS["v2"].softmax_scale == pytest.approx(0.1147213868, abs=1e-10)
    assert PRESETS["v3"].softmax_scale == pytest.approx(0.1352337789, abs=1e-10)
    assert PRESETS["v2"].rope.amplitude == 1


def test_yarn_stretches_only_the_slow_pairs():
    # For width 64 and 4,096 positions, pair 10.5 turns 32 times and pair 22.5 turns once.
    ratio = PRESETS["v2"].rope.frequencies(64) * 1e4 ** (np.arange(32) / 32)
    np.testing.assert_allclose(ratio, np.interp(np.arange(32), [10, 23], [1, 1 / 40]), rtol=1e-12)


@pytest.mark.parametrize(("key", "mscale", "all_dim"), [("mscale", 0.5, 0), ("mscale_all_dim", 1, 0.5)])
def test_a_lone_mscale_key_takes_deepseeks_default_for_the_other(key, mscale, all_dim):
    rope = read(rope_parameters={"rope_type": "yarn", "factor": math.e, key: 0.5}).rope
    assert rope.amplitude == pytest.approx((1 + mscale / 10) / (1 + all_dim / 10))
    assert rope.softmax_gain == pytest.approx((1 + all_dim / 10) ** 2)


def test_spellings_give_the_same_model():
    old = values(rope_scaling={"type": "yarn", **YARN}, rope_theta=500, q_lora_rank=None, comment={"any": []})
    del old["rope_parameters"]
    new = values(rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN, "factor": 40.0}, hidden_size=40.0)
    del new["q_lora_rank"]
    both = old | {"rope_parameters": {"rope_type": "default", "rope_theta": 500}}
    assert Config.from_dict(old) == Config.from_dict(new | {"rope_scaling": None}) == Config.from_dict(both)
    assert Config.from_dict(old).rope.theta == 500


def test_v2_renormalises_or_scales_and_v3_does_both():
    rules = [read(name, norm_topk_prob=flag).router for name in ("v2", "v3") for flag in (False, True)]
    assert [(rule.renormalise, rule.scale) for rule in rules] == [(False, 4), (True, 1), (False, 2.5), (True, 2.5)]


def test_greedy_routing_ignores_groups():
    assert (read().router.groups, read(topk_method="greedy").router.groups) == (4, 1)


def test_moe_layer_freq_is_honoured():
    assert read(num_hidden_layers=5, moe_layer_freq=2).moe_layers == (False, False, True, False, True)


def test_the_indexers_rope_follows_the_model_unless_stated():
    assert not PRESETS["v3.2"].indexer.interleaved
    assert PRESETS["glm-5"].indexer.interleaved
    assert not read("glm-5", indexer_rope_interleave=False).indexer.interleaved


def test_shared_indexers_in_each_spelling():
    for spelling in ({"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}):
        assert read("glm-5.2", indexer_types=None, **spelling).indexer.layers == (True, False, True, False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("v2", {"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ("v2", {"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope' is not supported"),
        ("v2", {"rope_scaling": {"type": "yarn", "attention_factor": 1}}, "attention_factor"),
        ("v2", {"attention_bias": True}, "attention_bias True"),
        ("v2", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("v2", {"scoring_func": "tanh"}, "scoring_func 'tanh'"),
        ("v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("v3", {"rope_interleave": False}, "rope_interleave False"),
        ("v2", {"kv_lora_rank": None}, "kv_lora_rank is missing"),
        ("v2", {"hidden_size": "40"}, "hidden_size must be a whole number.*'40'"),
        ("v2", {"num_hidden_layers": 10**9}, "num_hidden_layers.*1,024"),
        ("v2", {"qk_rope_head_dim": 7}, "qk_rope_head_dim must be even"),
        ("v2", {"n_group": 3}, "n_group .3. must divide"),
        ("v2", {"num_experts_per_tok": 5}, "num_experts_per_tok .5. exceeds the 4"),
        ("glm-5", {"indexer_types": ["shared", "full"]}, "starts with a shared layer"),
        ("glm-5", {"indexer_types": ["full"]}, "indexer_types must list all 2 layers"),
        ("glm-5", {"q_lora_rank": None}, "q_lora_rank is missing"),
    ],
)
def test_what_the_model_does_not_compute_is_refused_by_name(name, changes, message):
    with pytest.raises(dsv2.Error, match=message):
        read(name, **changes)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(sorted(values("glm-5.2") | values("v2"))),
    st.sampled_from([None, True, -1, 0, 1, 2.5, 10**400, math.nan, "", "full", [], [[]], [1, 2, 3, 4], {}, {"a": 1}]),
    st.sampled_from(["v2", "glm-5.2"]),
)
def test_any_value_is_refused_or_survives_json(key, value, name):
    try:
        config = read(name, **{key: value})
    except dsv2.Error:
        return
    assert Config.from_dict(config.to_dict()) == config


def test_with_layers_keeps_the_first_ones():
    short = PRESETS["glm-5.2"].with_layers(4)
    assert (short.moe_layers, short.indexer.layers) == ((False, False, False, True), (True, True, True, False))
    with pytest.raises(dsv2.Error, match="with_layers"):
        replace(short, num_hidden_layers=2)


def test_the_notebook_display_escapes_text():
    shown = replace(PRESETS["v3.2"], model_type="<script>")._repr_html_()
    assert "&lt;script&gt;" in shown
    assert "<script>" not in shown
    assert "58 of 61" in shown


def test_a_factor_that_would_be_ignored_is_refused():
    with pytest.raises(dsv2.Error, match=r"factor.*no rope_type"):
        dsv2.Config.from_dict(PRESETS["v2-lite"].to_dict() | {"rope_scaling": {"factor": 4}})


@pytest.mark.parametrize(("read", "given"), [(dsv2.Config.from_dict, "config.json"), (dsv2.Config.from_file, {})])
def test_a_path_and_a_dict_are_not_mistaken_for_each_other(read, given):
    with pytest.raises(dsv2.Error, match=f"not {type(given).__name__}"):
        read(given)
