"""Runs the attention kernels and the grouped matmul on the gate's examples, under NVIDIA's compute-sanitizer.

    python -m tests.kernels.sanitize [OPERATION...]

It fails if memcheck or racecheck reports anything. Candidates that the card does not get are left out.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import jax

from dsv2_platforms import describe, trial_target
from dsv2_platforms.launches import targets_to_try
from tests.lanes import made_for

# The signatures to run, by their place among the operation's. Small ones, since racecheck is slow.
SIGNATURES = {
    "mla_prefill": (0, 2, 8),
    "mla_prepare": (3,),
    "mla_attend": (2,),
    "mla_decode": (2, 5),
    "sparse_mla": (1,),
    "index_topk": (1,),
    "project": (0, 11, 12),
    "experts": (3, 4, 9, 10, 11),
    "choose_experts": (1, 6),
}


def cases(name, device):
    return [
        (operation, candidate, signature)
        for operation, candidate, signature in made_for(device)
        if operation.name == name
        and operation.signatures.index(signature) in SIGNATURES[name]
        and candidate.name not in ("xla", "cudnn")
    ]


def launch(name):
    for operation, candidate, signature in cases(name, describe()):
        # The last has few SMs, so a block has many pieces of work, and uses its shared memory again.
        *_, target = targets_to_try(trial_target(candidate.call_for(signature)))
        kernel = jax.jit(partial(candidate.run, target, signature))
        for example in operation.examples_for(candidate)(signature):
            jax.block_until_ready(kernel(*example))
        print(f"launched {name}/{candidate.name} on signature {operation.signatures.index(signature)}", flush=True)


def sanitize(name, tool):
    # Each array gets an allocation of its own, or memcheck would see only the edges of JAX's pool.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    options = ["--tool", tool, "--error-exitcode=1", "--print-limit=8", "--report-api-errors=no"]
    program = [sys.executable, "-c", f"from tests.kernels.sanitize import launch; launch({name!r})"]
    command = ["compute-sanitizer", *options, "--target-processes=application-only", *program]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"==== {tool}, {name}\n{done.stdout}", end="", flush=True)
    return done.returncode == 0 and "launched" in done.stdout


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        clean = list(
            pool.map(lambda job: sanitize(*job), product(sys.argv[1:] or SIGNATURES, ("memcheck", "racecheck")))
        )
    sys.exit(not all(clean))
