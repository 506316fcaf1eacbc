import subprocess
import sys

import jax
import numpy as np
import pytest

import dsv2
from dsv2.model import export_step
from dsv2_platforms import watch_kernels
from tests.checkpoints import CHECKPOINTS, expected
from tests.models import assert_logits, load

LOADER = """
import sys
from pathlib import Path

import jax
import numpy as np

import dsv2

checkpoint, folder = map(Path, sys.argv[1:])
model, tokens = dsv2.load(checkpoint, dtype="float32"), np.load(checkpoint / "expected.npz")["tokens"]
prefill, decode = (jax.export.deserialize(bytearray((folder / name).read_bytes())) for name in ("prefill", "decode"))
weights = jax.tree.leaves(model)
first, cache = prefill.call(weights, tokens, np.int32([60, 5]), model.new_cache(2, 76))
second, cache = decode.call(weights, tokens[[0, 1], [60, 5]], cache)
assert isinstance(cache, dsv2.Cache) and cache.capacity == 76
np.save(folder / "logits.npy", [first, second])
"""


@pytest.mark.slow
def test_exported_steps_run_in_another_process(tmp_path):
    model, want = load("v2-lite"), expected("v2-lite")
    tokens, cache = want["tokens"], model.new_cache(2, 76)
    with watch_kernels() as served:
        prefill = export_step(dsv2.Model.prefill, model, tokens, want["prompt_lengths"], cache)
        decode = export_step(dsv2.Model.decode, model, jax.ShapeDtypeStruct((2,), np.int32), cache)
    assert {each.candidate for each in served} == {"xla"}
    (tmp_path / "prefill").write_bytes(prefill.serialize())
    (tmp_path / "decode").write_bytes(decode.serialize())
    command = [sys.executable, "-c", LOADER, CHECKPOINTS / "v2-lite", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert_logits(np.load(tmp_path / "logits.npy"), want["logits"][[0, 1], [[59, 4], [60, 5]]])


def test_a_bound_method_is_refused():
    model = load("v3")
    with pytest.raises(dsv2.Error, match="and then the model"):
        export_step(model.decode, np.zeros(1, np.int32), model.new_cache(1, 8))
