"""PEFT's adapters, against PEFT's logits. scripts/check_exports.py has PEFT itself open the ones that we write."""

import json
import shutil
import warnings

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import dsv2
from dsv2.model.lora import Update, attach, updates_of
from tests.checkpoints import ADAPTERS, CHECKPOINTS, LLAMA
from tests.dsv2.checkpoint.weights import bits, codes_of
from tests.models import assert_logits, logits_of

BASES = {
    "patterns": CHECKPOINTS / "v2-lite",
    "all-linear": CHECKPOINTS / "v3.2",
    "per-expert": CHECKPOINTS / "v3-fp8",
    "llama": LLAMA,
}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
O_PROJ = "base_model.model.model.layers.0.self_attn.o_proj"


def adapted(name, adapter=None, **options):
    return dsv2.load(BASES[name], dtype="float32", adapter=adapter or ADAPTERS / name, **options)


def assert_pefts_logits(model, name):
    want = np.load(ADAPTERS / name / "expected.npz")
    assert_logits(logits_of(model, want["tokens"]), want["logits"])


def added(model):
    """What each adapter adds to its weight."""
    return {path: u.scale * np.asarray(u.a) @ np.asarray(u.b) for path, u in updates_of(model).items()}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ADAPTERS / "patterns", tmp_path / "adapter")


@pytest.mark.parametrize("name", ["patterns", "all-linear", "llama"])
def test_an_adapter_gives_pefts_logits(name):
    assert_pefts_logits(adapted(name), name)


def test_an_adapter_for_each_expert_on_a_quantised_base_on_a_mesh():
    model = adapted("per-expert", quantize="fp8", mesh="tensor=2,expert=2")
    assert codes_of(model)["layers.1.mlp.experts.base_module.up_proj"] == "fp8"
    assert model.layers[1].mlp.experts.up_proj.lora_a[...].addressable_shards[0].data.shape == (4, 40, 2)
    assert_pefts_logits(model, "per-expert")


@pytest.mark.parametrize("name", ["patterns", pytest.param("llama", marks=pytest.mark.slow)])
def test_a_merged_export_gives_pefts_logits(name, tmp_path):
    dsv2.save(adapted(name), tmp_path, format="safetensors")
    merged = dsv2.load(tmp_path)
    assert not updates_of(merged)
    assert_pefts_logits(merged, name)


def test_we_write_the_tensors_that_peft_wrote(tmp_path):
    dsv2.save(adapted("patterns"), tmp_path, format="peft")
    ours, theirs = load_file(tmp_path / WEIGHTS), load_file(ADAPTERS / "patterns" / WEIGHTS)
    np.testing.assert_equal(ours, theirs)
    assert_pefts_logits(adapted("patterns", tmp_path), "patterns")


@pytest.mark.parametrize("name", ["all-linear", "per-expert"])
def test_an_exported_adapter_reads_back(name, tmp_path):
    dsv2.save(model := adapted(name), tmp_path, format="peft")
    if name == "all-linear":
        np.testing.assert_equal(load_file(tmp_path / WEIGHTS), load_file(ADAPTERS / name / WEIGHTS))
    before, after = added(model), added(adapted(name, tmp_path))
    assert before.keys() == after.keys()
    for path in before:
        np.testing.assert_allclose(after[path], before[path], rtol=0, atol=1e-6, err_msg=path)


@pytest.mark.parametrize("ranks", [{"gate": 2, "up": 2}, {"gate": 1, "up": 3}, {"gate": 2}, {"up": 2}], ids=str)
def test_experts_adapters_come_back_at_their_own_ranks(ranks, tmp_path):
    model, rng = dsv2.load(BASES["patterns"], dtype="float32"), np.random.default_rng(0)
    for name, rank in ranks.items():
        a, b = (rng.standard_normal(shape, np.float32) for shape in ((8, 40, rank), (8, rank, 12)))
        attach(model, {f"layers.1.mlp.experts.{name}_proj": Update(a, b, 4 / rank)})
    dsv2.save(model, tmp_path, format="peft")
    restored = adapted("patterns", tmp_path)
    assert {path: update.rank for path, update in updates_of(restored).items()} == {
        f"layers.1.mlp.experts.{name}_proj": rank for name, rank in ranks.items()
    }
    for path, before in added(model).items():
        np.testing.assert_allclose(added(restored)[path], before, rtol=0, atol=1e-5)


def test_an_adapter_for_the_rewritten_llama_says_so_and_reads_back(tmp_path):
    with pytest.warns(UserWarning, match="fits the rewritten model"):
        dsv2.save(model := adapted("llama"), tmp_path, format="peft")
    trained = {path[:-1] for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    assert {path[-1] for path in trained} == {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    path = "layers.1.self_attn.q_proj"
    np.testing.assert_array_equal(added(adapted("llama", tmp_path))[path], added(model)[path])


@pytest.mark.slow
def test_orbax_keeps_adapters_apart_and_the_rest_frozen(tmp_path):
    model = adapted("all-linear")
    model.norm.weight = nnx.Param(model.norm.weight[...])
    dsv2.save(model, tmp_path / "orbax")
    restored = dsv2.load(tmp_path / "orbax")
    assert bits(restored) == bits(model) and nnx.graphdef(restored) == nnx.graphdef(model)
    with pytest.raises(dsv2.Error, match=r"would lose what is trained beside the adapters: norm\.weight"):
        dsv2.save(restored, tmp_path / "peft", format="peft")
    with pytest.raises(dsv2.Error, match="already has an adapter"):
        dsv2.load(tmp_path / "orbax", adapter=ADAPTERS / "all-linear")


def test_an_adapter_beside_its_base_is_applied_or_named(copy):
    shutil.copytree(BASES["patterns"], copy, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="also holds a PEFT adapter, which is not applied"):
        assert not updates_of(dsv2.load(copy))
    with warnings.catch_warnings(action="error"):
        assert updates_of(dsv2.load(copy, adapter=copy / ".." / copy.name))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"use_dora": True}, "use_dora is True, which dsv2 does not implement"),
        ({"bias": "all"}, "bias 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"an_option_of_tomorrow": 1}, "an_option_of_tomorrow"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"layers_to_transform": 1}, r"does not target: layers\.0\."),
        ({"exclude_modules": r".*1\.self_attn\.o_proj"}, r"does not target: layers\.1\.self_attn\.o_proj\.$"),
        ({"target_modules": ["proj", "lm_head"]}, "does not target: .* and 5 more"),
        ({"r": 5}, "a rank of 5 imply"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(copy, changes, message):
    (copy / CONFIG).write_text(json.dumps(json.loads((copy / CONFIG).read_text()) | changes))
    with pytest.raises(dsv2.Error, match=message):
        adapted("patterns", copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{O_PROJ}.lora_B.weight": None}, r"lacks the lora_B of layers\.0\.self_attn\.o_proj"),
        ({f"{O_PROJ}.lora_A.weight": np.full((3, 80), np.nan, np.float32)}, "holds NaN"),
        ({f"{O_PROJ}.lora_magnitude_vector": np.ones(40)}, "more than LoRA.*lora_magnitude_vector"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused(copy, changes, message):
    tensors = load_file(copy / WEIGHTS) | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, copy / WEIGHTS)
    with pytest.raises(dsv2.Error, match=message):
        adapted("patterns", copy)


def test_the_wrong_folder_is_named(copy):
    with pytest.raises(dsv2.Error, match="is for another model: this one has no projection lm_head"):
        adapted("llama", copy)
    with pytest.raises(dsv2.Error, match=r"is not a PEFT adapter: it has no adapter_config\.json"):
        adapted("patterns", BASES["patterns"])
    with pytest.raises(dsv2.Error, match=r"is a PEFT adapter\. Give its base"):
        dsv2.load(copy)
    (copy / WEIGHTS).rename(copy / "adapter_model.bin")
    with pytest.raises(dsv2.Error, match="Pickles"):
        adapted("patterns", copy)


def test_an_llm_takes_an_adapter():
    llm = dsv2.LLM(BASES["patterns"], dtype="float32", adapter=ADAPTERS / "patterns")
    assert bits(llm.model) == bits(adapted("patterns"))
    with pytest.raises(dsv2.Error, match="adapter applies while a checkpoint is read"):
        dsv2.LLM(llm.model, adapter=ADAPTERS / "patterns")


@pytest.mark.slow
def test_generation_uses_the_adapter():
    want, model = np.load(ADAPTERS / "patterns" / "expected.npz"), adapted("patterns")
    prompt = want["tokens"][0, :9].tolist()
    [done] = dsv2.LLM(model).generate(prompt, max_tokens=3, temperature=0, stop_tokens=[])
    np.testing.assert_allclose(done.logprobs[0], nnx.log_softmax(want["logits"][0, 8]).max(), atol=1e-4)
    in_one_pass = nnx.log_softmax(logits_of(model, np.array([[*prompt, *done.token_ids]]))[0, 8:-1])
    np.testing.assert_allclose(done.logprobs, in_one_pass.max(-1), atol=1e-4)
