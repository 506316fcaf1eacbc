"""`quantize=`, the memory plan, and what else must work with quantised weights."""

import gzip
import importlib
import json
import shutil
from functools import cache

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.checkpoint import open_checkpoint
from dsv2.checkpoint.parameters import weights_of
from dsv2.checkpoint.rounding import FORMATS, round_weight
from dsv2.memory import bytes_per_device
from dsv2.model import page_bytes
from dsv2.presets import PRESETS
from dsv2_kernels.quantised import Quantised
from tests.checkpoints import CHECKPOINTS, QUANTISED, WITH_TOKENIZER, expected
from tests.dsv2.checkpoint.weights import bits, codes_of, shardings, values
from tests.models import assert_logits, greedy, logits_of, loss

transfer = importlib.import_module("dsv2.checkpoint.transfer")
SMALL = QUANTISED / "kimi-k2.5"  # One layer, so few shapes. Its experts are int4, and the rest is plain.
VERSION_2 = CHECKPOINTS.parent / "format-2"


@cache
def rounded(codes):
    return dsv2.load(WITH_TOKENIZER, dtype="float32", quantize=codes)


def by_largest_value(groups, codes):
    """The usual rounding, in which a group's largest value takes the last code. For int4 this is GGUF's Q4_0."""
    largest = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    last = {"fp8": 448, "int8": -128, "int4": -8}[codes]
    scale = np.where(largest == 0, 1, largest / last)
    if codes == "fp8":
        return scale * np.float64((groups / scale).astype(ml_dtypes.float8_e4m3fn))
    return scale * np.clip(np.round(groups / scale), last, -last - 1)


@pytest.mark.parametrize("codes", FORMATS)
def test_rounding_has_less_error_than_scaling_by_the_largest_value(codes):
    rng = np.random.default_rng(0)
    sizes = np.array([1, 2**-24, 1e4, 0])[:, None, None]
    weight = np.float32(sizes * rng.standard_t(6, (4, 64, 384)))
    got = jax.jit(lambda weight: round_weight(weight, codes, "float32").unpack())(weight)
    usual = by_largest_value(np.float64(weight).reshape(-1, FORMATS[codes].group), codes).reshape(weight.shape)
    ours, theirs = (np.square(np.float64(each) - weight).sum((1, 2)) for each in (got, usual))
    assert (ours[:3] < 0.95 * theirs[:3]).all(), ours[:3] / theirs[:3]
    assert ours[3] == 0


@pytest.mark.parametrize("codes", ["int4", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fp8", "int8"))])
def test_projections_are_rounded_and_the_rest_is_as_it_was(codes):
    model, original = rounded(codes), values(dsv2.load(WITH_TOKENIZER, dtype="float32"))
    assert codes_of(model) == {
        path: codes for path in original if ("proj" in path and "kv_b" not in path) or path == "lm_head.weight"
    }
    for path, weight in values(model).items():
        error = np.linalg.norm(weight - original[path]) / np.linalg.norm(original[path])
        assert error < {"fp8": 0.03, "int8": 0.006, "int4": 0.09}[codes] if path in codes_of(model) else error == 0


@pytest.mark.slow
def test_neither_the_mesh_nor_the_pieces_change_the_rounding(monkeypatch):
    want, round_piece, sizes = values(rounded("int4")), transfer._round_piece, []
    monkeypatch.setattr(transfer, "PIECE_BYTES", 5000)
    monkeypatch.setattr(transfer, "_round_piece", lambda *a: sizes.append(a[0].nbytes) or round_piece(*a))
    model = dsv2.load(WITH_TOKENIZER, dtype="float32", quantize="int4", mesh="tensor=2")
    np.testing.assert_equal(values(model), want)
    assert max(sizes) <= 1.5 * 5000


def test_a_checkpoint_that_is_already_in_that_form_is_kept_as_it_is():
    assert bits(dsv2.load(SMALL, quantize="int4")) == bits(dsv2.load(SMALL))
    assert list(codes_of(dsv2.load(SMALL))) == [f"layers.0.mlp.experts.{p}_proj" for p in ("down", "gate", "up")]


def test_block_fp8_is_expanded_unless_asked_for():
    expanded, kept = (dsv2.load(CHECKPOINTS / "v3-fp8", quantize=quantize) for quantize in (None, "fp8"))
    assert not codes_of(expanded) and set(codes_of(kept).values()) == {"fp8"}
    np.testing.assert_equal(values(kept), values(expanded))


@pytest.mark.slow
def test_block_fp8_on_eight_devices_gives_transformers_logits_and_tokens():
    model = dsv2.load(CHECKPOINTS / "v3-fp8", dtype="float32", quantize="fp8", mesh="tensor=4,expert=2")
    want = expected("v3-fp8")
    assert_logits(logits_of(model, want["tokens"]), want["logits"])
    np.testing.assert_array_equal(greedy(model, want["tokens"], want["prompt_lengths"], 16), want["greedy"])


@pytest.mark.slow
def test_one_quantised_form_is_rounded_to_another_alike_from_either_kind_of_folder(tmp_path):
    dsv2.save(dsv2.load(SMALL), tmp_path)
    published, saved = (dsv2.load(source, quantize="int8") for source in (SMALL, tmp_path))
    assert set(codes_of(published).values()) == {"int8"}
    assert bits(saved) == bits(published)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "quantize must be 'fp8', 'int8', 'int4' or 'none', not 'int3'"),
        ({"quantize": True}, "quantize must be"),
        ({"quantize": "int4", "mesh": "tensor=4"}, "down_proj.*int4.*another mesh"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(dsv2.Error, match=message):
        dsv2.load(WITH_TOKENIZER, **options)


def config_only(folder, preset, **more):
    (folder / "config.json").write_text(json.dumps(PRESETS[preset].to_dict() | more))
    return open_checkpoint(folder)


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (20, r"fit with --quantize .* fp8 \(16.2 GB\) or int8 \(16.2 GB\) or int4"),
        (12, r"set to int4 \(9.7 GB\)\."),
        (5, "Even with --quantize int4 they need 9.7 GB"),
    ],
)
def test_a_refusal_for_memory_names_the_settings_that_would_fit(tmp_path, monkeypatch, free, advice):
    monkeypatch.setattr("dsv2.memory.host_free_bytes", lambda: free * 10**9)
    with pytest.raises(dsv2.Error, match=advice):
        config_only(tmp_path, "v2-lite").load()


@pytest.mark.parametrize("name", ["awq", "gptq", "kimi-k2.5"])
def test_the_plan_is_what_loading_takes(name):
    checkpoint = open_checkpoint(QUANTISED / name)
    plan, model = (jax.tree.leaves(step(mesh="tensor=2,expert=2")) for step in (checkpoint.plan, checkpoint.load))
    assert [(a.shape, a.dtype, a.sharding) for a in plan] == [(a.shape, a.dtype, a.sharding) for a in model]


@pytest.mark.published
def test_r1_as_published_fits_on_eight_h200s_with_room_for_a_cache(tmp_path, published):
    tensors = json.loads(gzip.decompress((published / "DeepSeek-R1.tensors.json.gz").read_bytes()))
    index = {"weight_map": {name: tensor["file"] for name, tensor in tensors.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    checkpoint = config_only(
        tmp_path, "v3", quantization_config={"quant_method": "fp8", "weight_block_size": [128] * 2}
    )
    model = checkpoint.outline(mesh="tensor=8", quantize="fp8")
    weights = bytes_per_device(jax.tree.leaves(model))
    assert weights / 1e9 == pytest.approx(85.3, abs=0.1)
    assert weights + 163_840 // 64 * page_bytes(model.config, model.dtype) < 0.75 * 141e9


def with_adapters(model):
    for owner, name in ((model.layers[0].self_attn, "q_a_proj"), (model.layers[0].mlp.shared_experts, "down_proj")):
        base, noise = getattr(owner, name), nnx.initializers.normal(0.1)
        sizes = base.in_features, 3, base.out_features
        setattr(owner, name, nnx.LoRA(*sizes, base_module=base, b_initializer=noise, rngs=nnx.Rngs(0)))
    return model


@pytest.mark.slow
def test_adapters_on_a_quantised_base_get_the_gradients_that_they_get_on_the_expanded_one():
    tokens, gradient = jnp.arange(10)[None], nnx.jit(nnx.grad(loss))  # Of every Param: the norms and the router too.
    got, want = (
        dict(nnx.to_flat_state(gradient(with_adapters(dsv2.load(QUANTISED / "awq", dtype="float32", **how)), tokens)))
        for how in ({"mesh": "tensor=2,expert=2"}, {"quantize": "none"})
    )
    assert sum(path[-1] in ("lora_a", "lora_b") and bool(got[path][...].any()) for path in got) == 4
    assert not any("experts" in path for path in got)
    for path, value in got.items():
        np.testing.assert_allclose(value[...], want[path][...], atol=1e-4 * np.abs(want[path][...]).max())


def test_format_version_2_still_opens():
    """The folder is `dsv2.save` of the gptq checkpoint, with `with_adapters`. It is never made again."""
    restored, published = dsv2.load(VERSION_2), with_adapters(dsv2.load(QUANTISED / "gptq"))
    base = {path: weight for path, weight in bits(published).items() if "lora" not in path}
    assert (restored.config, bits(restored).keys()) == (published.config, bits(published).keys())
    assert bits(restored).items() >= base.items()
    assert f"{sum(weight.size for weight in weights_of(restored).values()):,}" in restored._repr_html_()


def test_a_damaged_format_in_the_manifest_is_named(tmp_path):
    """One flipped bit makes 32 into 33, and the scales still have the shape that this implies."""
    path = shutil.copytree(VERSION_2, tmp_path / "saved") / "dsv2.json"
    manifest = json.loads(path.read_text())
    manifest["quantised"]["layers.0.mlp.experts.up_proj"]["group"] ^= 1
    path.write_text(json.dumps(manifest))
    with pytest.raises(dsv2.Error, match=r"dsv2\.json: .*experts\.up_proj"):
        dsv2.load(path.parent)


def test_a_save_keeps_the_codes_and_restores_on_a_mesh_that_cuts_its_groups(tmp_path):
    model = with_adapters(dsv2.load(QUANTISED / "gptq"))
    dsv2.save(model, tmp_path)
    assert bits(dsv2.load(tmp_path)) == bits(model)
    restored = dsv2.load(tmp_path, mesh="tensor=2,expert=2")
    np.testing.assert_equal(values(restored), values(model))
    assert shardings(restored) == shardings(open_checkpoint(tmp_path).plan(mesh="tensor=2,expert=2"))


@pytest.mark.slow
def test_a_save_can_be_expanded():
    expanded = dsv2.load(VERSION_2, dtype="float32", quantize="none", mesh="tensor=4")
    assert not codes_of(expanded)
    np.testing.assert_equal(values(expanded), values(dsv2.load(VERSION_2, dtype="float32")))


def test_a_model_whose_scales_were_cast_is_saved_as_it_is(tmp_path):
    model = dsv2.load(QUANTISED / "gptq", dtype="float32")
    cast = jax.tree.map(lambda a: a.astype(jnp.float32) if jnp.issubdtype(a.dtype, jnp.floating) else a, model)
    assert bits(cast) != bits(model)
    dsv2.save(cast, tmp_path)
    np.testing.assert_equal(values(dsv2.load(tmp_path)), values(cast))


def test_scales_that_do_not_fit_their_format_are_not_saved(tmp_path):
    model = dsv2.load(SMALL)
    stack = model.layers[0].mlp.experts.up_proj
    stack.set_value(Quantised(stack.values, stack.scales[..., :1], None, stack.format, stack.dtype))
    with pytest.raises(dsv2.Error, match=r"up_proj\.scales.*shape"):
        dsv2.save(model, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("codes", FORMATS)
def test_a_gpu_rounds_and_computes_as_well_as_a_cpu(codes):
    model, tokens = dsv2.load(WITH_TOKENIZER, dtype="float32", quantize=codes), expected("v2-lite")["tokens"]
    with jax.default_device(cpu := jax.devices("cpu")[0]):
        want, here = values(dsv2.load(WITH_TOKENIZER, dtype="float32")), values(rounded(codes))
        logits = logits_of(jax.device_put(model, cpu), tokens)
    for path, weight in values(model).items():
        assert np.linalg.norm(weight - want[path]) <= 1.02 * np.linalg.norm(here[path] - want[path]), path
    assert_logits(logits_of(model, tokens), np.asarray(logits))
