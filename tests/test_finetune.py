"""scripts/finetune.py, on a tiny mixture of experts."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsv2
from dsv2.text import ChatExample, Tokenizer
from scripts import finetune
from tests.checkpoints import ADAPTERS, CHECKPOINTS
from tests.models import load, logits_of

TINY = CHECKPOINTS / "v2-lite"


def chat(answer):
    return [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": answer}]


CHATS = [chat(name) for name in ("Zoë", "Ingrid", "Old Tam\u2028and Pablo")]
LINES = [json.dumps({"messages": messages}, ensure_ascii=False) for messages in CHATS]
LONG = json.dumps({"messages": chat("buzz " * 40), "id": 7})


@pytest.fixture
def run(tmp_path):
    def run(lines, *flags):
        (data := tmp_path / "chats.jsonl").write_text("\n".join(lines), encoding="utf-8")
        finetune.main([*map(str, (data, tmp_path / "run", "--model", TINY, "--length", 64, *flags))])

    return run


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 3), st.integers(1, 3), st.integers(0, 9))
def test_every_example_is_one_whole_document_in_each_epoch(sizes, batch, epochs, seed):
    examples = [ChatExample([n] * size, [(n + i) % 2 == 0 for i in range(size)]) for n, size in enumerate(sizes)]
    seen = Counter()
    for rows in finetune.plan_batches(examples, 9, batch, epochs, seed):
        arrays = finetune.as_arrays(rows, 9, batch)
        assert arrays["tokens"].shape == (batch, 9) and arrays["segment_ids"].any()
        for tokens, ids, weights in zip(arrays["tokens"], arrays["segment_ids"], arrays["weights"], strict=True):
            for segment in set(ids) - {0}:
                document = tokens[ids == segment].tolist()
                assert (document, weights[ids == segment].tolist()) == examples[document[0]]
                seen[document[0]] += 1
    assert seen == dict.fromkeys(range(len(sizes)), epochs)


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ([LINES[0], "", '{"messages": ['], [], "line 3, column 15: not valid JSON"),
        (['{"prompt": "Who?"}'], [], 'line 1: each line must be an object with "messages"'),
        ([LINES[0], json.dumps({"messages": CHATS[0][:1]})], [], "line 2: .*assistant"),
        ([*LINES, LONG, LONG], [], r"longer than --length 64: 2 in .*first on line 4, of up to \d+ tokens"),
        ([LONG], ["--skip-long"], "no example to train on"),
        (LINES, ["--model", CHECKPOINTS / "v3.2", "--tokenizer", TINY], "The tokenizer gives the id"),
    ],
)
def test_bad_data_is_named_before_anything_is_written(run, tmp_path, lines, flags, message):
    with pytest.raises(dsv2.Error, match=message):
        run(lines, *flags)
    assert not (tmp_path / "run").exists()


def test_an_adapter_folder_that_is_not_this_runs_is_left_alone(run, tmp_path):
    dsv2.save(load("v2-lite", adapter=ADAPTERS / "patterns"), tmp_path / "run/adapter", format="peft")
    with pytest.raises(dsv2.Error, match="already holds"):
        run(LINES)


def answer_loss(model):
    """From a plain pass over each conversation by itself."""
    losses = []
    for ids, mask in map(Tokenizer(model.assets).encode_example, CHATS):
        logits = np.asarray(logits_of(model, np.pad([ids], ((0, 0), (0, 64 - len(ids))))), np.float64)[0]
        losses += [np.logaddexp.reduce(logits[i - 1]) - logits[i - 1, ids[i]] for i in np.flatnonzero(mask)]
    return np.mean(losses)


@pytest.mark.slow
def test_a_run_learns_and_resumes_exactly(run, tmp_path, capsys):
    lines, out = [*LINES, LONG], tmp_path / "run"
    flags = ["--mesh=data=2", "--batch=2", "--epochs=8", "--learning-rate=0.03", "--save-every=3", "--skip-long"]
    flags += ["--dtype=float32", "--targets=experts.down_proj"]
    run(lines, *flags)
    log, whole = capsys.readouterr().err, (out / "adapter/adapter_model.safetensors").read_bytes()
    assert re.search("are not used: id.*Leaving out .* first on line 4", log, re.DOTALL)
    tuned = load("v2-lite", adapter=out / "adapter")
    assert np.asarray(tuned.layers[1].mlp.experts.down_proj.lora_b[...]).any()
    assert answer_loss(tuned) < answer_loss(load("v2-lite")) - 0.1

    earlier, last = sorted((out / "checkpoints").iterdir(), key=lambda path: int(path.name))
    shutil.rmtree(out / "adapter")
    (last / "_CHECKPOINT_METADATA").write_text("{")
    with pytest.raises(dsv2.Error, match=f"Cannot read .*{last.name}. Remove it"):
        run(lines, *flags)
    shutil.rmtree(last)
    with pytest.raises(dsv2.Error, match=r"another run: data was 3 examples .*, not 2 .*; --seed was 0, not 1\."):
        run(lines[1:], *flags, "--seed", 1)
    run(lines, *flags, "--save-every", 50)
    assert f"Resuming after step {earlier.name}." in capsys.readouterr().err
    assert (out / "adapter/adapter_model.safetensors").read_bytes() == whole
