from types import SimpleNamespace

import pytest

import dsv2
from dsv2 import memory
from dsv2.checkpoint.parameters import parameters
from dsv2.model import abstract_model
from dsv2.presets import PRESETS


def card(limit, used=0):
    statistics = {"bytes_limit": limit, "bytes_in_use": used}
    return SimpleNamespace(platform="gpu", device_kind="A100", process_index=0, memory_stats=lambda: statistics)


def needed(config, mesh=None):
    weights = parameters(abstract_model(config, "bfloat16", mesh)).values()
    return memory.bytes_per_device(weight.get_raw_value() for weight in weights)


def test_v2_lite_needs_more_than_jax_takes_of_a_40_gb_card(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    weights = needed(PRESETS["v2-lite"])
    with pytest.raises(dsv2.Error, match=r"31,412,968,448 bytes.*30,000,000,000 bytes.*XLA_CLIENT_MEM_FRACTION"):
        memory.check_weights_fit("V2-Lite", weights, [card(30 * 10**9)])
    memory.check_weights_fit("V2-Lite", weights, [card(37 * 10**9)])


def test_the_advice_names_the_setting_in_use_since_jax_refuses_both(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    advice = memory.memory_advice(card(1))
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in advice and "XLA_CLIENT_MEM_FRACTION" not in advice


def test_a_mesh_that_leaves_this_process_out_is_refused():
    with pytest.raises(dsv2.Error, match="none of this process's devices"):
        memory.check_weights_fit("V2-Lite", 1, [SimpleNamespace(process_index=1)])


def test_the_fullest_device_decides():
    assert memory.free_bytes([card(100, 10), card(100, 30)]) == 70
    assert memory.free_bytes([card(0)]) is None


def test_a_mesh_divides_the_need():
    config = PRESETS["v2-lite"].with_layers(8)
    assert 1 / 8 < needed(config, "tensor=8") / needed(config) < 1.05 / 8


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert memory.host_free_bytes() == 700
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.host_free_bytes() > 10**6
