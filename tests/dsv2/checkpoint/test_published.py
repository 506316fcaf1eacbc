import gzip
import importlib
import json
import math
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dsv2
from dsv2.checkpoint import open_checkpoint
from dsv2.checkpoint.inventory import check_names, check_tensors, published_shapes
from dsv2.checkpoint.packed import PackedTensor, open_packed
from dsv2.checkpoint.parameters import parameters
from dsv2.checkpoint.schemes import Scheme
from dsv2.checkpoint.shards import StoredTensor, _is_finite, read_header
from dsv2.model import abstract_model
from dsv2.presets import PRESETS
from dsv2_kernels.quantised import Format
from scripts.make_random_checkpoint import write_checkpoint
from tests.checkpoints import CHECKPOINTS
from tests.dsv2.checkpoint.weights import bits, shardings, values

transfer = importlib.import_module("dsv2.checkpoint.transfer")
BLOCK_FP8 = Scheme("fp8", (Format("fp8", 128, 128),))


def wanted_by(config):
    return published_shapes({path: p.shape for path, p in parameters(abstract_model(config, "bfloat16")).items()})


def tensors_of(name):
    return load_file(CHECKPOINTS / name / "model.safetensors")


def assert_holds(model, tensors):
    for path, parameter in parameters(model).items():
        name = path if path.startswith("lm_head") else f"model.{path}"
        if parameter.ndim == 3:
            want = np.stack([tensors[name.replace("experts.", f"experts.{e}.") + ".weight"] for e in range(8)])
        else:
            want = tensors[name]
        np.testing.assert_array_equal(np.float32(parameter[...]), np.float32(want), path)


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("mesh", [None, "tensor=4,expert=2", "tensor=2,expert=4"])
def test_the_weights_are_those_that_the_safetensors_library_reads(dtype, mesh, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 600)
    model = dsv2.load(CHECKPOINTS / "v3.2", dtype=dtype, mesh=mesh)
    assert_holds(model, tensors_of("v3.2"))
    assert model.dtype == model.lm_head.weight.dtype == (dtype or "bfloat16")
    assert model.layers[1].mlp.gate.e_score_correction_bias.dtype == "float32"
    if mesh:
        assert shardings(model) == shardings(abstract_model(model.config, model.dtype, mesh))


@pytest.mark.parametrize("mesh", [None, "expert=2"])
def test_an_accelerators_way_of_joining_pieces_on_the_device(mesh, monkeypatch):
    aligned = transfer._allocate
    monkeypatch.setattr(transfer, "PIECE_BYTES", 2200)
    monkeypatch.setattr(transfer, "_HostShard", transfer._Shard)
    # A CPU device copies a misaligned array, as an accelerator copies any.
    monkeypatch.setattr(transfer, "_allocate", lambda size: aligned(size + 4)[4:])
    assert_holds(dsv2.load(CHECKPOINTS / "v2", mesh=mesh), tensors_of("v2"))


def test_sharded_fp8_is_the_same_as_whole_fp8(monkeypatch):
    whole = dsv2.load(CHECKPOINTS / "v3-fp8")
    monkeypatch.setattr(transfer, "PIECE_BYTES", 600)
    assert bits(dsv2.load(CHECKPOINTS / "v3-fp8", mesh="tensor=4,expert=2")) == bits(whole)


def test_fp8_expands_to_bfloat16_whatever_dtype_the_config_names(tmp_path):
    config = json.loads((CHECKPOINTS / "v3-fp8" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    assert open_checkpoint(tmp_path).plan().dtype == "bfloat16"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_any_region_of_576_fp8_rows_in_blocks_of_128(tmp_path, dtype):
    random = np.random.default_rng(0)
    weight = random.normal(0, 50, (576, 300)).astype(ml_dtypes.float8_e4m3fn)
    scale = random.uniform(0.5, 2, (5, 3)).astype(np.float32)
    save_file({"weight": weight, "weight_scale_inv": scale}, tmp_path / "a.safetensors")
    tensor = open_packed("a", weight.shape, read_header(tmp_path / "a.safetensors"), BLOCK_FP8)
    want = (np.float32(weight) * scale.repeat(128, 0).repeat(128, 1)[:576, :300]).astype(dtype)
    regions = [tuple(slice(*sorted(random.choice(n + 1, 2, False))) for n in want.shape) for _ in range(20)]
    for region in [np.s_[0:576, 0:300], *regions]:
        tensor.read(region, got := np.empty(want[region].shape, dtype))
        assert got.tobytes() == want[region].tobytes()


def test_each_byte_is_read_once_however_many_devices_hold_it(monkeypatch):
    read, elements = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda *a: (elements.append(a[2].size), read(*a)))
    model = dsv2.load(CHECKPOINTS / "v2", mesh="tensor=2,expert=4")
    assert sum(elements) == sum(math.prod(shape) for shape in wanted_by(model.config).values())


def test_loading_on_a_cpu_compiles_nothing_and_respects_the_default_device(caplog):
    with jax.log_compiles(), jax.default_device(jax.devices()[-1]):
        model = dsv2.load(CHECKPOINTS / "v3-fp8", dtype="float16")
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert {device for sharding in shardings(model).values() for device in sharding.device_set} == {jax.devices()[-1]}


def test_loaded_weights_can_be_donated():
    model = dsv2.load(CHECKPOINTS / "v2", dtype="float32")
    want = 2 * np.array(model.lm_head.weight[...], copy=True)
    np.testing.assert_array_equal(jax.jit(lambda w: 2 * w, donate_argnums=0)(model.lm_head.weight[...]), want)


def test_tensors_that_are_known_not_to_be_needed_are_skipped(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "glm-4.7-flash", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    spare = ("lm_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.2.eh_proj.weight")
    save_file(tensors | dict.fromkeys(spare, np.ones(3, np.float32)), folder / "model.safetensors")
    assert_holds(dsv2.load(folder), tensors)


def rewritten(folder, name, tensors=None, **settings):
    """A copy of a tiny checkpoint with other tensors, or other settings in its config."""
    folder.mkdir(exist_ok=True)
    config = json.loads((CHECKPOINTS / name / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or tensors_of(name), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("mesh", [None, "tensor=2,expert=4"])
def test_experts_that_were_saved_stacked(tmp_path, mesh):
    tensors, prefix = tensors_of("v3"), "model.layers.1.mlp.experts"
    gate, up, down = (
        np.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    assert_holds(dsv2.load(rewritten(tmp_path, "v3", tensors), mesh=mesh), tensors_of("v3"))
    with pytest.raises(dsv2.Error, match=r"experts\.down_proj.*shape"):
        dsv2.load(rewritten(tmp_path, "v3", tensors | {f"{prefix}.down_proj": down.swapaxes(1, 2).copy()}))


@pytest.mark.parametrize("scale_dtype", [np.float32, ml_dtypes.float8_e8m0fnu, np.uint8])
def test_stacked_experts_in_block_fp8_with_scales_of_any_kind(tmp_path, scale_dtype):
    random, prefix = np.random.default_rng(0), "model.layers.1.mlp.experts"
    tensors, want = {name: tensor for name, tensor in tensors_of("v3").items() if prefix not in name}, {}
    for name, (rows, columns) in {"gate_up_proj": (24, 40), "down_proj": (40, 12)}.items():
        codes = random.normal(0, 50, (8, rows, columns)).astype(ml_dtypes.float8_e4m3fn)
        exponents = random.integers(115, 125, (8, rows // 4, -(-columns // 16)), np.uint8)
        scales = np.float32(2.0 ** (exponents - 127.0))
        stored = exponents if scale_dtype is np.uint8 else scales.astype(scale_dtype)
        tensors |= {f"{prefix}.{name}": codes, f"{prefix}.{name}_scale_inv": stored}
        want[name] = np.float32(codes) * scales.repeat(4, 1).repeat(16, 2)[..., :columns]
    rewritten(tmp_path, "v3", tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [4, 16]})
    for quantize in (None, "fp8"):
        got = values(dsv2.load(tmp_path, quantize=quantize))
        gate, up, down = (got[f"layers.1.mlp.experts.{name}_proj"] for name in ("gate", "up", "down"))
        np.testing.assert_equal({"gate_up_proj": np.concatenate([gate, up], 1), "down_proj": down}, want)
    rewritten(tmp_path, "v3", tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 16]})
    with pytest.raises(dsv2.Error, match="straddle"):
        dsv2.load(tmp_path)


def test_an_indexer_that_the_pattern_leaves_unused_is_skipped(tmp_path):
    model = dsv2.load(rewritten(tmp_path, "glm-5", indexer_types=None, index_topk_pattern="FS"))
    assert [layer.self_attn.indexer is not None for layer in model.layers] == [True, False]
    assert_holds(model, tensors_of("glm-5"))


def test_a_float32_router_stays_float32_also_through_a_save(tmp_path):
    name, tensors = "model.layers.1.mlp.gate.weight", tensors_of("v2")
    # In bfloat16 these rows are all the same, and the first experts would win the tie.
    tensors[name] = np.full((8, 40), 1 / 8, np.float32) + np.float32(np.arange(8) * 2**-17)[:, None]
    model = dsv2.load(rewritten(tmp_path / "published", "v2", tensors))
    dsv2.save(model, tmp_path / "saved")
    for each in (model, dsv2.load(tmp_path / "saved"), dsv2.load(tmp_path / "saved", dtype="float16")):
        assert each.layers[1].mlp.gate.weight[...].tobytes() == tensors[name].tobytes()
    seen = {}
    model.layers[1].mlp(np.ones((1, 40), model.dtype), record=lambda name, value: seen.update({name: value()}))
    assert (model.dtype, seen["experts"].tolist()) == ("bfloat16", [[7, 6, 5]])


def test_routers_that_are_no_wider_than_their_checkpoint_take_the_models_dtype(tmp_path):
    wide = rewritten(tmp_path, "v2", {k: np.float32(v) for k, v in tensors_of("v2").items()}, dtype="float32")
    for source in (CHECKPOINTS / "v2", wide):
        assert dsv2.load(source, dtype="bfloat16").layers[1].mlp.gate.weight.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "value", "dtype", "fault"),
    [
        ("layers.1.mlp.gate.e_score_correction_bias", np.nan, None, "NaN"),
        ("layers.1.mlp.gate.e_score_correction_bias", np.inf, None, "infinite"),
        ("layers.0.self_attn.indexer.wk.weight", -np.nan, None, "NaN"),
        ("layers.1.self_attn.indexer.k_norm.bias", np.nan, "float32", "NaN"),
        ("layers.1.mlp.experts.5.down_proj.weight", -np.inf, None, "infinite"),
        ("embed_tokens.weight", 1e5, "float16", "infinite in float16"),
    ],
)
@pytest.mark.parametrize("mesh", [None, "tensor=2"])
def test_a_value_that_is_not_finite_is_named_by_its_tensor(tmp_path, name, value, dtype, fault, mesh):
    tensors = tensors_of("v3.2")
    tensors[f"model.{name}"].flat[-1] = value
    with pytest.raises(dsv2.Error, match=f"model.{name} in .* holds .*{fault}"):
        dsv2.load(rewritten(tmp_path, "v3.2", tensors), dtype=dtype, mesh=mesh)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn])
def test_the_quick_test_for_finite_values_agrees_with_numpy_on_every_value(dtype):
    values = np.arange(256 ** np.dtype(dtype).itemsize, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert _is_finite(values[finite])
    assert not any(_is_finite(np.append(values[:3], value)) for value in values[~finite])


def test_a_bias_of_minus_infinity_may_switch_an_expert_off(tmp_path):
    tensors = tensors_of("v3")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"][2] = -np.inf
    assert_holds(dsv2.load(rewritten(tmp_path, "v3", tensors)), tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_whose_files_were_saved_on_windows(tmp_path, encoding):
    folder = shutil.copytree(CHECKPOINTS / "v2-lite", tmp_path / "my model é")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    got, want = open_checkpoint(folder), open_checkpoint(CHECKPOINTS / "v2-lite")
    assert (got.config, got.assets) == (want.config, want.assets)


def test_a_random_checkpoint_loads(tmp_path):
    config = dsv2.Config.from_file(CHECKPOINTS / "v3.2" / "config.json")
    write_checkpoint(config, tmp_path / "model", shard_bytes=30_000)
    shards = list(tmp_path.glob("model/*.safetensors"))
    model = dsv2.load(tmp_path / "model")
    assert (model.config, len(shards) > 1) == (config, True)
    assert json.loads((tmp_path / "model/config.json").read_bytes())["architectures"] == ["DeepseekV32ForCausalLM"]
    assert_holds(model, {name: tensor for shard in shards for name, tensor in load_file(shard).items()})
    assert np.std(np.float32(model.lm_head.weight[...])) == pytest.approx(40**-0.5, rel=0.1)


@pytest.mark.published
def test_the_published_v2_lite_map_is_accounted_for(published):
    index = json.loads(gzip.decompress((published / "DeepSeek-V2-Lite.model.safetensors.index.json.gz").read_bytes()))
    wanted = wanted_by(PRESETS["v2-lite"])
    assert wanted.keys() == index["weight_map"].keys()
    assert sum(map(math.prod, wanted.values())) == index["metadata"]["total_size"] // 2 == 15_706_484_224


@pytest.mark.published
def test_the_published_r1_map_is_accounted_for(published):
    entries = json.loads(gzip.decompress((published / "DeepSeek-R1.tensors.json.gz").read_bytes()))
    stored = {
        name: StoredTensor(name, Path(e["file"]), 0, tuple(e["shape"]), e["dtype"]) for name, e in entries.items()
    }
    wanted = wanted_by(PRESETS["v3"])
    used = check_names("R1", PRESETS["v3"], wanted, stored, BLOCK_FP8)
    assert all(name.startswith("model.layers.61.") for name in stored.keys() - set(used))
    tensors = check_tensors(wanted, stored, BLOCK_FP8).values()
    scaled = [tensor for tensor in tensors if isinstance(tensor, PackedTensor)]
    assert len(tensors) + len(scaled) == len(used)
    assert {tensor.format for tensor in scaled} == set(BLOCK_FP8.formats)


@pytest.mark.gpu
def test_reused_buffers_do_not_leak_into_weights_on_a_gpu(monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 2200)
    model = dsv2.load(CHECKPOINTS / "v3.2")
    assert {device.platform for device in model.lm_head.weight[...].devices()} == {"gpu"}
    assert_holds(model, tensors_of("v3.2"))
