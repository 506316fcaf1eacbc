import jax
import numpy as np
import pytest
from flax import nnx

import dsv2
from dsv2.model import head
from dsv2.model.lora import LoRAExperts, Update, attach, updates_of
from tests.checkpoints import CHECKPOINTS, LLAMA, expected
from tests.models import assert_logits, load, loss


def adapted(targets, **options):
    return dsv2.add_lora(load("v2"), targets, **{"rank": 2, "rngs": nnx.Rngs(0)} | options)


def test_gradients_reach_only_the_adapters_and_follow_from_transformers():
    """While lora_b is zero, its gradient is scale·aᵀ·(the weight's gradient)ᵀ, and transformers has given that."""
    model, want = adapted(["layers.1.*", "lm_head"], alpha=5), expected("v2", "gradients.npz")
    value, gradients = nnx.jit(nnx.value_and_grad(loss))(model, expected("v2")["tokens"])
    got = {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(gradients)}
    updates = updates_of(model)
    np.testing.assert_allclose(value, want["loss"], rtol=1e-5)
    assert len(updates) == 13 and got.keys() == {f"{path}.lora_{half}" for path in updates for half in "ab"}
    for path, update in updates.items():
        of_weight = want[path if update.a.ndim == 3 else f"{path}.weight"]
        assert_logits(got[f"{path}.lora_b"], 2.5 * np.asarray(update.a).mT @ of_weight.mT)
        assert not np.asarray(got[f"{path}.lora_a"]).any()


@pytest.mark.parametrize("quantize", ["none", pytest.param("fp8", marks=pytest.mark.slow)])
def test_a_few_tokens_merge_only_their_experts_to_the_same_effect(quantize):
    model, rng = load("v3-fp8", quantize=quantize), np.random.default_rng(0)
    a, b, x = (rng.standard_normal(shape, np.float32) for shape in ((8, 40, 2), (8, 2, 12), (4, 40)))
    attach(model, {"layers.1.mlp.experts.up_proj": Update(a, b, 0.1)})
    ids, weights = np.int32([[7, 7, -1], [0, 5, 8], [1, 2, 3], [4, 5, 6]]), np.ones((4, 3), np.float32)
    call, experts = jax.jit(LoRAExperts.__call__), model.layers[1].mlp.experts
    assert_logits(call(experts, x[:2], ids[:2], weights[:2], x[:2]), call(experts, x, ids, weights, x)[:2])


@pytest.mark.parametrize(
    ("targets", "paths"),
    [
        ("o_proj", ["0.self_attn.o_proj", "1.self_attn.o_proj"]),
        (["model.layers.1.self_attn.q_?_proj"], ["1.self_attn.q_a_proj", "1.self_attn.q_b_proj"]),
        (["experts.up_proj", "gate"], ["1.mlp.experts.up_proj", "1.mlp.gate"]),
        (["down_proj"], ["0.mlp.down_proj", "1.mlp.experts.down_proj", "1.mlp.shared_experts.down_proj"]),
    ],
)
def test_a_target_is_the_end_of_a_path(targets, paths):
    assert sorted(updates_of(adapted(targets))) == [f"layers.{path}" for path in paths]


def test_a_second_call_adds_adapters_of_another_rank():
    model = dsv2.add_lora(adapted("experts.up_proj"), "experts.gate_proj", rank=1, alpha=4, rngs=nnx.Rngs(1))
    assert [(update.rank, update.scale) for update in updates_of(model).values()] == [(1, 4), (2, 1)]
    with pytest.raises(dsv2.Error, match="gate_proj already has an adapter"):
        dsv2.add_lora(model, "gate_proj", rank=2, rngs=nnx.Rngs(1))
    assert len(updates_of(model)) == 2


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (["o_proj", "v_proj"], {}, "'v_proj' names no projection.*self_attn.kv_b_proj"),
        ("proj", {}, "names no projection"),
        ([], {}, "targets must name projections"),
        ("o_proj", {"rank": 0}, "rank must be at least 1"),
        ("o_proj", {"rank": 1.5}, "rank must be a whole number"),
        ("o_proj", {"alpha": float("nan")}, "alpha must be a positive number"),
        ("o_proj", {"rngs": 0}, "rngs must be like"),
    ],
)
def test_bad_arguments_are_named(targets, options, message):
    with pytest.raises(dsv2.Error, match=message):
        adapted(targets, **options)


def test_what_could_not_be_trained_takes_no_adapter():
    with pytest.raises(dsv2.Error, match="names no projection that can be trained"):
        dsv2.add_lora(load("v3.2"), "wq_b", rngs=nnx.Rngs(0))
    with pytest.raises(dsv2.Error, match="kv_a_proj_with_mqa takes no adapter"):
        dsv2.add_lora(dsv2.load(LLAMA), "self_attn.*", rngs=nnx.Rngs(0))


def test_an_edits_parameters_stay_its_own_and_trainable():
    vector, module = nnx.Param(np.zeros(40, np.float32)), nnx.Linear(40, 40, rngs=nnx.Rngs(0))
    steer, mapped = dsv2.Edit("hidden", 0, add=vector), dsv2.Edit("hidden", 1, apply=module)
    dsv2.add_lora(load("v2").with_edits(steer, mapped), "o_proj", rngs=nnx.Rngs(0))
    assert steer.add is vector and isinstance(module.kernel, nnx.Param)


def test_a_target_that_has_been_replaced_is_not_passed_over():
    attention = (model := load("v2")).layers[1].self_attn
    attention.o_proj = nnx.Sequential(attention.o_proj)
    with pytest.raises(dsv2.Error, match=r"layers\.1\.self_attn\.o_proj cannot take an adapter"):
        dsv2.add_lora(model, "o_proj", rngs=nnx.Rngs(0))
    assert list(updates_of(dsv2.add_lora(model, "layers.0.*.o_proj", rngs=nnx.Rngs(0)))) == [
        "layers.0.self_attn.o_proj"
    ]


def test_a_new_adapter_does_not_round_a_float32_router():
    model, rng = dsv2.load(CHECKPOINTS / "v2", dtype="bfloat16"), np.random.default_rng(0)
    mixture, x = model.layers[1].mlp, rng.standard_normal((64, 40)).astype(model.dtype)
    mixture.gate.weight = nnx.Param(rng.standard_normal((8, 40), np.float32))
    call = jax.jit(lambda mixture: mixture(x))
    before = call(mixture)
    dsv2.add_lora(model, "gate", rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(call(mixture), before)


@pytest.mark.parametrize("kind", ["add_lora", "nnx.LoRA"])
def test_a_new_adapter_on_a_bfloat16_head_does_not_round_the_logits(kind):
    model = dsv2.load(CHECKPOINTS / "v2", dtype="bfloat16")
    hidden = np.random.default_rng(0).standard_normal((4, 40)).astype(model.dtype)
    before, base = head(model, hidden), model.lm_head
    if kind == "add_lora":
        dsv2.add_lora(model, "lm_head", rngs=nnx.Rngs(0))
    else:
        model.lm_head = nnx.LoRA(base.in_features, 2, base.out_features, base_module=base, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(head(model, hidden), before, rtol=0, atol=1e-5)
