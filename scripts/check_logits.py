"""Holds dsv2's bf16 logits on this GPU, with the kernels that it selects, against transformers' in float32.

    python scripts/make_random_checkpoint.py v2-lite FOLDER --layers 4
    python scripts/check_logits.py FOLDER

bf16 has an error of its own, so the yardstick is transformers' bf16 run of the same folder. This fails if our error is
more than 1.5 times that. It needs torch and transformers beside dsv2, and room for the weights three times over.
"""

import argparse
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import dsv2
from dsv2.engine.compiler import compiler_options
from dsv2_platforms import kernels_used

BATCH, PROMPT, STEPS, ALLOWED = 16, 600, 24, 1.5


def peer_logits(folder: str, tokens: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """After each of the last 2·STEPS tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cuda")
    with torch.inference_mode():
        rows = [model(row[None], logits_to_keep=2 * STEPS).logits for row in torch.tensor(tokens, device="cuda")]
    return torch.cat(rows).float().cpu().numpy()


def our_logits(folder: str, tokens: np.ndarray) -> dict[str, tuple[np.ndarray, tuple[slice, slice]]]:
    """For each path through the model, its logits, and the part of `peer_logits` that they should equal."""
    model, options = dsv2.load(folder, dtype=jnp.bfloat16), compiler_options("cuda")
    whole = jax.jit(lambda model, row: model(row[None])[0, -2 * STEPS :], compiler_options=options)
    prefill = jax.jit(dsv2.Model.prefill, donate_argnames="cache", compiler_options=options)
    decode = jax.jit(dsv2.Model.decode, donate_argnames="cache", compiler_options=options)

    results = {"prefill": (np.stack([whole(model, row) for row in tokens]), np.s_[:, :])}
    for batch in (1, BATCH):
        cache, steps = model.new_cache(batch, PROMPT + STEPS), []
        for half in np.split(tokens[:batch, :PROMPT], 2, axis=1):
            logits, cache = prefill(model, half, np.full(batch, PROMPT // 2), cache)
        if batch > 1:
            results["prefill after cached context"] = np.asarray(logits)[:, None], np.s_[:, STEPS - 1 : STEPS]
        for column in tokens[:batch, PROMPT:].T:
            logits, cache = decode(model, column, cache)
            steps.append(logits)
        results[f"decode, batch of {batch}"] = np.stack(steps, 1), np.s_[:batch, STEPS:]
    return results


def error(got: np.ndarray, want: np.ndarray) -> float:
    """The median over positions. A close call in a router falls either way in any bf16 run, and would own a mean."""
    return float(np.median(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    folder = parser.parse_args().folder
    vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
    tokens = np.random.default_rng(0).integers(vocabulary, size=(BATCH, PROMPT + STEPS), dtype=np.int32)
    exact, rounded = (peer_logits(folder, tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
    torch.cuda.empty_cache()
    passed = True
    for name, (logits, part) in our_logits(folder, tokens).items():
        ours, theirs = error(logits, exact[part]), error(rounded[part], exact[part])
        print(f"{name:30} relative error {ours:.5f}, transformers in bf16 {theirs:.5f}")
        passed &= ours <= ALLOWED * theirs
    print("kernels:", kernels_used())
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
