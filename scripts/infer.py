"""A whole inference loop on the public interface, to copy and change. `dsv2.LLM` also batches requests.

python scripts/infer.py "The capital of France is" --max-tokens 32
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import dsv2

STEPS = 8  # Tokens that the device draws by itself before the host reads them.


def draw(logits: Array, temperature: float, key: Array) -> Array:
    return jax.random.categorical(key, logits / temperature) if temperature else logits.argmax(-1)


# The model is an argument, so its weights are not compiled in. The cache is made here, so it is known to be empty.
# The option spares a GPU tuning matrix products of its own, which would run only once.
@jax.jit(static_argnames=("capacity", "temperature"), compiler_options={"xla_gpu_enable_triton_gemm": False})
def prefill(
    model: dsv2.Model, prompt: Array, key: Array, capacity: int, temperature: float
) -> tuple[Array, dsv2.Cache]:
    logits, cache = model.prefill(prompt[None], jnp.array([len(prompt)]), model.new_cache(1, capacity))
    return draw(logits, temperature, key), cache


# The cache is donated, so it is updated in place.
@jax.jit(donate_argnames="cache", static_argnames=("temperature", "stop_tokens"))
def decode(
    model: dsv2.Model, token: Array, cache: dsv2.Cache, key: Array, temperature: float, stop_tokens: frozenset[int]
) -> tuple[Array, Array, dsv2.Cache]:
    def draw_at(logits: Array, positions: Array) -> Array:
        return draw(logits, temperature, jax.random.fold_in(key, positions[0]))

    drawn, cache = model.decode_steps(token, cache, STEPS, draw_at, stop_tokens)
    return drawn[0], drawn[:, -1], cache


def stream(step: Callable[..., Any], model: dsv2.Model, token: Array, cache: dsv2.Cache, key: Array) -> Iterator[int]:
    """The device is given its next steps before the host reads the last ones, so it never waits."""
    ready = token
    while True:
        ready.copy_to_host_async()
        drawn, token, cache = step(model, token, cache, key)
        yield from ready.tolist()
        ready = drawn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", help="a hub id or a folder; without it, a small default")
    parser.add_argument("--dtype")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.prompt or args.max_tokens < 1 or not args.temperature >= 0:
        parser.error("give a prompt, --max-tokens of at least 1, and a --temperature of at least 0")

    llm = dsv2.LLM(args.model, dtype=args.dtype)  # For its model and its tokenizer only.
    model, prompt, key = llm.model, jnp.array(llm.encode(args.prompt)), jax.random.key(args.seed)

    # Both are compiled ahead of time, to keep that out of the timing.
    first = prefill.lower(model, prompt, key, len(prompt) + args.max_tokens, args.temperature).compile()
    start = time.perf_counter()
    token, cache = jax.block_until_ready(first(model, prompt, key))
    prefill_seconds = time.perf_counter() - start
    step = decode.lower(model, token, cache, key, args.temperature, llm.stop_tokens).compile()

    answer, shown, times = [], "", []
    for new in islice(stream(step, model, token, cache, key), args.max_tokens):
        if new in llm.stop_tokens:
            break
        if new < 0:
            raise dsv2.Error(f"the logits are not finite: a weight is broken, or {model.dtype} overflowed")
        answer.append(new)
        text = llm.decode(answer).rstrip("\ufffd")  # A character may be split over several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
        times.append(time.perf_counter())
    print(llm.decode(answer)[len(shown) :])
    print(f"prefill: {len(prompt) / prefill_seconds:.1f} tokens/s", file=sys.stderr)
    if len(times) > 2:
        arrivals = [*times[:-1:STEPS], times[-1]]  # A token from each call.
        print(f"decode: {STEPS / np.median(np.diff(arrivals)):.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except dsv2.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
