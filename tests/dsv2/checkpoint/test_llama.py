import json
import shutil

import numpy as np
import pytest

import dsv2
from dsv2.checkpoint import open_checkpoint
from dsv2.text import Tokenizer, generation_defaults
from tests.checkpoints import CHECKPOINTS, LLAMA
from tests.dsv2.checkpoint.weights import bits
from tests.models import assert_logits, greedy, logits_of


def test_a_rewritten_llama_gives_the_originals_logits():
    model, want = dsv2.load(LLAMA, dtype="float32"), np.load(LLAMA / "expected.npz")
    assert (model.config.model_type, model.config.moe_layers) == ("deepseek_v2", (False, True))
    assert_logits(logits_of(model, want["tokens"]), want["logits"])


def test_the_rewrite_can_be_sharded():
    assert bits(dsv2.load(LLAMA, mesh="tensor=2,expert=3")) == bits(dsv2.load(LLAMA))


def test_a_save_keeps_the_rewrite_and_its_refusal_of_float16(tmp_path):
    dsv2.save(model := dsv2.load(LLAMA), tmp_path)
    restored = dsv2.load(tmp_path)
    assert (restored.config, bits(restored)) == (model.config, bits(model))
    for source in (LLAMA, tmp_path):
        with pytest.raises(dsv2.Error, match="float16 would round"):
            dsv2.load(source, dtype="float16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type 'llama3'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"intermediate_size": 42}, "split in four"),
    ],
)
def test_a_llama_that_would_not_be_exact_is_refused(tmp_path, changes, message):
    config = shutil.copytree(LLAMA, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(dsv2.Error, match=message):
        dsv2.load(config.parent)


@pytest.mark.hub
def test_the_default_model_answers_as_transformers_does_for_the_original():
    rows = json.loads((CHECKPOINTS.parent / "default_model.json").read_text())
    checkpoint = open_checkpoint()
    assert "deepseek-ai/DeepSeek-V2-Lite-Chat" in checkpoint.notice
    assert generation_defaults(checkpoint.assets).stop_tokens == (2,)
    tokenizer, lengths = Tokenizer(checkpoint.assets), np.array([len(row["prompt"]) for row in rows])
    tokens = np.array([np.pad(row["prompt"], (0, max(lengths) - len(row["prompt"]))) for row in rows])
    answers = greedy(checkpoint.load(dtype="float32"), tokens, lengths, max(len(row["answer"]) for row in rows))
    for row, answer in zip(rows, answers, strict=True):
        assert tokenizer.encode_chat(row["messages"]) == row["prompt"]
        assert answer[: len(row["answer"])].tolist() == row["answer"]
        assert tokenizer.decode(row["answer"]) == row["text"]
