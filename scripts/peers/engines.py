"""One engine's side of `compare.py vllm`: seeded requests through dsv2 or vLLM, timed from outside as JSON.

It imports only NumPy and the engine that it times, so each may have an environment of its own.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

REPEATS = 3


class Workload(NamedTuple):
    batches: list[int]  # Sequences that decode at once,
    context: int  # each after this many tokens,
    steps: int  # for this many steps.
    lengths: list[int]  # Of the prompts whose first token is timed.

    @property
    def longest(self) -> int:
        return max(self.context + self.steps, *self.lengths) + 1

    @property
    def cache_tokens(self) -> int:
        """With room for a part-filled page in each sequence, so that neither engine pre-empts."""
        return max(self.longest + 128, max(self.batches) * (self.context + self.steps + 128))


type Generate = Callable[[list[list[int]], int], list[list[int]]]  # That many greedy tokens after each prompt.


def start_dsv2(folder: Path, work: Workload, extra: dict[str, Any]) -> tuple[Generate, dict[str, Any]]:
    import dsv2

    settings = {"max_context": work.longest, "max_batch": max(work.batches), "cache_tokens": work.cache_tokens} | extra
    llm = dsv2.LLM(folder, **settings)
    llm.warm_up()

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        return [done.token_ids for done in llm.generate(prompts, max_tokens=count, temperature=0, stop_tokens=())]

    return generate, {"version": dsv2.__version__, "settings": settings}


def start_vllm(folder: Path, work: Workload, extra: dict[str, Any]) -> tuple[Generate, dict[str, Any]]:
    # Its processes talk over sockets, and it reports its use unless told not to.
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    import vllm

    settings = {"max_model_len": work.longest, "max_num_seqs": max(work.batches), "skip_tokenizer_init": True} | extra
    llm = vllm.LLM(str(folder), **settings)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        greedy = vllm.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False)
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate, {"version": version("vllm"), "settings": settings}


ENGINES = {"dsv2": start_dsv2, "vllm": start_vllm}


def measure(generate: Generate, work: Workload, vocabulary: int) -> dict[str, Any]:
    """Each case runs once before it is timed. Every prompt is new, so that no prefix cache helps."""
    random, first_tokens = np.random.default_rng(0), []

    def seconds(batch: int, length: int, count: int) -> float:
        prompts = random.integers(vocabulary, size=(batch, length)).tolist()
        start = time.perf_counter()
        answers = generate(prompts, count)
        elapsed = time.perf_counter() - start
        if [len(answer) for answer in answers] != [count] * batch:
            sys.exit(f"error: the engine did not give {count} tokens for each of {batch} prompts")
        first_tokens.extend(answer[0] for answer in answers)
        return elapsed

    def step(batch: int) -> float:
        return (seconds(batch, work.context, 1 + work.steps) - seconds(batch, work.context, 1)) / work.steps

    def median(case: Callable[..., float], *arguments: int) -> float:
        return statistics.median([case(*arguments) for _ in range(1 + REPEATS)][1:])

    times = {f"decode {batch}x{work.context}": median(step, batch) for batch in work.batches}
    times |= {f"prefill {length}": median(seconds, 1, length, 1) for length in work.lengths}
    return {"seconds": times, "first_tokens": first_tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload", type=json.loads)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("output", type=Path)  # vLLM logs to the standard output.
    args = parser.parse_args()
    config, work = json.loads((args.folder / "config.json").read_bytes()), Workload(*args.workload)
    generate, about = ENGINES[args.engine](args.folder, work, args.settings)
    measured = measure(generate, work, config.get("text_config", config)["vocab_size"])
    args.output.write_text(json.dumps(about | measured), encoding="utf-8")


if __name__ == "__main__":
    main()
