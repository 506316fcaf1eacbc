import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from dsv2.engine.compiler import loaded_apart

PROGRAM = """
import jax
from dsv2.engine.compiler import use_persistent_cache

use_persistent_cache()
print(jax.jit(lambda: jax.numpy.arange(3).sum())())
"""


@pytest.mark.slow
def test_a_truncated_entry_in_the_compilation_cache_is_replaced(tmp_path):
    def run():
        environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | environment, capture_output=True)
        assert (done.returncode, done.stdout) == (0, b"3\n") and b"Error reading" not in done.stderr

    run()
    [entry] = tmp_path.glob("*-cache")
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 2])
    (sound := tmp_path / "other-cache").write_bytes(whole)
    (empty := tmp_path / "empty-cache").touch()
    run()
    assert len(entry.read_bytes()) > 0.9 * len(whole) and sound.exists() and not empty.exists()


def test_repeats_are_loaded_apart_on_their_device_unless_they_cannot_be():
    device, heard = jax.devices()[-1], []
    x = jax.device_put(np.arange(3.0), device)
    plain = jax.jit(lambda x: x + 1).lower(x).compile()
    talking = jax.jit(lambda x: (jax.debug.callback(lambda: heard.append(1)), x + 1)[1]).lower(x).compile()
    programs = loaded_apart([plain, talking, plain, talking, plain], device)
    assert len({*programs[::2]}) == 3 and programs[1::2] == [talking, talking]
    for program in programs:
        x = program(x)
    jax.effects_barrier()
    assert (x.tolist(), x.devices(), heard) == ([5, 6, 7], {device}, [1, 1])
