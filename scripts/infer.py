"""A whole inference loop on the public interface, to copy and change. `dsv2.LLM` is the fast one.

python scripts/infer.py "The capital of France is" --max-tokens 32
"""

import argparse
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import dsv2

type Drawn = tuple[Array, dsv2.Cache]


def draw(logits: Array, temperature: float, key: Array) -> Array:
    return jax.random.categorical(key, logits / temperature) if temperature else logits.argmax(-1)


# The model is an argument, so its weights are not compiled in; the cache is donated, so it is updated in place.
@jax.jit(donate_argnames="cache", static_argnames="temperature")
def prefill(
    model: dsv2.Model, tokens: Array, lengths: Array, cache: dsv2.Cache, key: Array, temperature: float
) -> Drawn:
    logits, cache = model.prefill(tokens, lengths, cache)
    return draw(logits, temperature, key), cache


@jax.jit(donate_argnames="cache", static_argnames="temperature")
def decode(model: dsv2.Model, token: Array, cache: dsv2.Cache, key: Array, temperature: float) -> Drawn:
    logits, cache = model.decode(token, cache)
    return draw(logits, temperature, jax.random.fold_in(key, cache.lengths[0])), cache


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
    model, prompt, key = llm.model, llm.encode(args.prompt), jax.random.key(args.seed)
    cache = model.new_cache(1, len(prompt) + args.max_tokens)

    arguments = model, jnp.array([prompt]), jnp.array([len(prompt)]), cache, key
    compiled = prefill.lower(*arguments, args.temperature).compile()  # Ahead of time, to keep it out of the timing.
    start = time.perf_counter()
    token, cache = jax.block_until_ready(compiled(*arguments))
    prefill_seconds = time.perf_counter() - start

    answer, shown, times = [], "", []
    while (new := token.item()) not in llm.stop_tokens:
        answer.append(new)
        text = llm.decode(answer).rstrip("\ufffd")  # A character may be split over several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
        times.append(time.perf_counter())
        if len(answer) == args.max_tokens:
            break
        token, cache = decode(model, token, cache, key, args.temperature)
    print(llm.decode(answer)[len(shown) :])
    print(f"prefill: {len(prompt) / prefill_seconds:.1f} tokens/s", file=sys.stderr)
    if len(times) > 2:  # The median leaves out the step that compiled.
        print(f"decode: {1 / np.median(np.diff(times)):.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except dsv2.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
