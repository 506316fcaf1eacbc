"""Exports, against the files that transformers wrote. scripts/check_exports.py has transformers itself open them."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors
from flax import nnx
from safetensors.numpy import load_file

import dsv2
from dsv2.checkpoint import export
from tests.checkpoints import CHECKPOINTS, LLAMA, QUANTISED, WITH_TOKENIZER
from tests.dsv2.checkpoint.weights import bits, codes_of, values


@pytest.fixture
def model():
    return dsv2.load(WITH_TOKENIZER)


def tensors_in(folder):
    found = {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    return {name: (t.dtype, t.shape, t.tobytes()) for name, t in found.items()}


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["v2-lite", "v3", "glm-4.7-flash", "glm-5.2", "youtu"])
def test_an_export_is_what_transformers_wrote(name, tmp_path):
    dsv2.save(model := dsv2.load(CHECKPOINTS / name), tmp_path, format="safetensors")
    assert tensors_in(tmp_path) == tensors_in(CHECKPOINTS / name)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, CHECKPOINTS / name))
    for key in ("architectures", "model_type", "num_key_value_heads", "bos_token_id", "eos_token_id"):
        assert ours[key] == theirs[key]
    restored = dsv2.load(tmp_path)
    assert (restored.config, restored.assets, restored.dtype) == (model.config, model.assets, model.dtype)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_a_large_model_on_a_mesh_is_cut_into_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    dsv2.save(model := dsv2.load(WITH_TOKENIZER, mesh="tensor=2,expert=2"), tmp_path, format="safetensors")
    assert len(list(tmp_path.glob("model-0000?-of-00003.safetensors"))) == 3
    assert tensors_in(tmp_path) == tensors_in(WITH_TOKENIZER) and bits(dsv2.load(tmp_path)) == bits(model)


def test_quantised_weights_are_expanded(tmp_path):
    dsv2.save(model := dsv2.load(QUANTISED / "awq"), tmp_path, format="safetensors")
    restored = dsv2.load(tmp_path)
    assert codes_of(model) and not codes_of(restored)
    np.testing.assert_equal(values(restored), values(model))


def test_flaxs_lora_is_merged(tmp_path):
    attention = (model := dsv2.load(WITH_TOKENIZER, dtype="float32")).layers[0].self_attn
    base, normal = attention.o_proj, nnx.initializers.normal(1)
    attention.o_proj = lora = nnx.LoRA(80, 2, 40, base_module=base, b_initializer=normal, rngs=nnx.Rngs(0))
    dsv2.save(model, tmp_path, format="safetensors")
    merged = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.o_proj.weight"]
    np.testing.assert_allclose(merged, base.weight[...] + (lora.lora_a[...] @ lora.lora_b[...]).T, rtol=0, atol=1e-6)


def test_the_rewritten_llamas_frequencies_become_a_longrope(tmp_path):
    dsv2.save(model := dsv2.load(LLAMA), tmp_path, format="safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    usual = 1e4 ** -(np.arange(6) / 6)
    np.testing.assert_allclose(usual / config["rope_scaling"]["long_factor"], np.tile(1e4 ** -(np.arange(3) / 3), 2))
    np.testing.assert_allclose(dsv2.load(tmp_path).config.rope.pair_frequencies, model.config.rope.pair_frequencies)
    config["rope_scaling"]["long_factor"][0] = 2.0
    with pytest.raises(dsv2.Error, match="'longrope' is not supported"):
        dsv2.Config.from_dict(config)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("v2", {"norm_topk_prob": True}, "ignores norm_topk_prob"),
        ("v3", {"mlp_layer_types": ["sparse", "dense"]}, "no dense layer after"),
        ("v3", {"scoring_func": "softmax", "topk_method": "greedy"}, "always has a sigmoid router"),
        ("v3", {"rope_scaling": {"rope_type": "yarn", "mscale": 0.5, "mscale_all_dim": 0}}, "scales YaRN otherwise"),
        ("v3.2", {"indexer_rope_interleave": True}, "ignores indexer_rope_interleave"),
        ("v3.2", {"indexer_types": ["full", "shared"]}, "an indexer in every layer"),
    ],
)
def test_a_config_that_transformers_would_misread_is_refused(name, changes, message):
    config = dsv2.Config.from_dict(json.loads((CHECKPOINTS / name / "config.json").read_text()) | changes)
    with pytest.raises(dsv2.Error, match=message):
        export.published_config(dsv2.Model(config, rngs=None))


def test_kimi_is_written_as_v3_and_its_tokenizer_gets_a_warning(tmp_path):
    model = dsv2.load(QUANTISED / "kimi-k2.5", quantize="none")
    model.assets = replace(model.assets, tiktoken="AA== 0")
    with pytest.warns(UserWarning, match="publisher's Python file"):
        dsv2.save(model, tmp_path, format="safetensors")
    assert model.config.model_type == "kimi_k2"
    assert dsv2.load(tmp_path).config == replace(model.config, model_type="deepseek_v3")


def test_what_cannot_be_exported_is_refused(model, tmp_path):
    with pytest.raises(dsv2.Error, match="format 'gguf' is not supported"):
        dsv2.save(model, tmp_path, format="gguf")
    with pytest.raises(dsv2.Error, match="this model has none"):
        dsv2.save(model, tmp_path, format="peft")
    model.norm = nnx.RMSNorm(40, rngs=nnx.Rngs(0))
    with pytest.raises(dsv2.Error, match="Cannot save the RMSNorm at norm"):
        dsv2.save(model, tmp_path, format="safetensors")
    assert not files_in(tmp_path)


def test_only_an_earlier_exports_own_files_are_replaced(model, tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    with pytest.raises(dsv2.Error, match="left alone"):
        dsv2.save(model, tmp_path, format="safetensors", overwrite=True)
    dsv2.save(other := dsv2.load(CHECKPOINTS / "v3"), folder := tmp_path / "export", format="safetensors")
    (folder / "tokenizer.json").write_text("Mine")
    before = files_in(folder)
    for format, overwrite, message in [
        ("safetensors", False, "--overwrite"),
        ("safetensors", True, r"tokenizer\.json is not from the earlier export"),
        ("orbax", True, "in this format"),
    ]:
        with pytest.raises(dsv2.Error, match=message):
            dsv2.save(model, folder, format=format, overwrite=overwrite)
    assert files_in(folder) == before
    (folder / "tokenizer.json").rename(folder / "README.md")
    for each in (model, other):
        dsv2.save(each, folder, format="safetensors", overwrite=True)
    assert sorted(os.listdir(folder)) == [".dsv2-export", "README.md", "config.json", "model.safetensors"]


def test_a_failed_export_leaves_the_earlier_one(model, tmp_path, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    dsv2.save(model, tmp_path, format="safetensors")
    before = files_in(tmp_path)
    monkeypatch.setattr("safetensors.numpy.save_file", full_disk)
    with pytest.raises(dsv2.Error, match=r"Cannot save to .*No space left"):
        dsv2.save(model, tmp_path, format="safetensors", overwrite=True)
    assert files_in(tmp_path) == before


def test_shards_are_not_written_beside_a_file_that_readers_would_prefer(model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    dsv2.save(model, tmp_path, format="safetensors")
    (tmp_path / "model.safetensors").write_bytes((WITH_TOKENIZER / "model.safetensors").read_bytes())
    with pytest.raises(dsv2.Error, match=r"model\.safetensors is not from the earlier export"):
        dsv2.save(model, tmp_path, format="safetensors", overwrite=True)
