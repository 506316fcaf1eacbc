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
from dsv2.checkpoint.fp8 import ScaledTensor
from dsv2.checkpoint.inventory import check_names, check_tensors, published_shapes
from dsv2.checkpoint.parameters import parameters
from dsv2.checkpoint.shards import StoredTensor, read_header
from dsv2.model import abstract_model
from dsv2.presets import PRESETS
from scripts.make_random_checkpoint import write_checkpoint
from tests.checkpoints import CHECKPOINTS
from tests.dsv2.checkpoint.weights import bits, shardings

transfer = importlib.import_module("dsv2.checkpoint.transfer")


def wanted_by(config):
    return published_shapes({path: p.shape for path, p in parameters(abstract_model(config, "bfloat16")).items()})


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
    assert_holds(model, load_file(CHECKPOINTS / "v3.2" / "model.safetensors"))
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
    assert_holds(dsv2.load(CHECKPOINTS / "v2", mesh=mesh), load_file(CHECKPOINTS / "v2" / "model.safetensors"))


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
    save_file({"weight": weight, "scale": scale}, tmp_path / "a.safetensors")
    tensor = ScaledTensor(**read_header(tmp_path / "a.safetensors"), block=(128, 128))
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
    used = check_names("R1", PRESETS["v3"], wanted, stored)
    assert all(name.startswith("model.layers.61.") for name in stored.keys() - set(used))
    tensors = [reader.__self__ for reader in check_tensors(wanted, stored, (128, 128)).values()]
    scaled = [tensor for tensor in tensors if isinstance(tensor, ScaledTensor)]
    assert len(tensors) + len(scaled) == len(used)
    assert any(tensor.weight.file != tensor.scale.file for tensor in scaled)


@pytest.mark.gpu
def test_reused_buffers_do_not_leak_into_weights_on_a_gpu(monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 2200)
    model = dsv2.load(CHECKPOINTS / "v3.2")
    assert {device.platform for device in model.lm_head.weight[...].devices()} == {"gpu"}
    assert_holds(model, load_file(CHECKPOINTS / "v3.2" / "model.safetensors"))
