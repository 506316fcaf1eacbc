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
    cached: int  # The shortest is also timed after this many cached tokens.

    @property
    def longest(self) -> int:
        return max(self.context + self.steps, *self.lengths, self.cached + min(self.lengths)) + 1

    @property
    def cache_tokens(self) -> int:
        """With room for a part-filled page in each sequence, so that neither engine pre-empts."""
        return max(self.longest + 128, max(self.batches) * (self.context + self.steps + 128))


class Timed(NamedTuple):
    seconds: float
    texts: list[list[int]]  # Prompts with their answers.
    cached: int  # The tokens of each that were not computed in that time.


type Generate = Callable[[list[list[int]], int], list[list[int]]]  # That many greedy tokens after each prompt.
type Report = Callable[[dict[str, Timed]], dict[str, Any]]  # What an engine has to say beside its times.


def start_dsv2(folder: Path, work: Workload, extra: dict[str, Any]) -> tuple[Generate, Report]:
    import dsv2
    from dsv2.bench.measure import Ceilings
    from dsv2.bench.models import least_decode, least_prefill

    settings = {"max_context": work.longest, "max_batch": max(work.batches), "cache_tokens": work.cache_tokens} | extra
    llm = dsv2.LLM(folder, **settings)
    llm.warm_up()
    ceilings = Ceilings.measure()  # Only now has the card cooled from the other engine's turn.

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        return [done.token_ids for done in llm.generate(prompts, max_tokens=count, temperature=0, stop_tokens=())]

    def floor(name: str, case: Timed) -> float:
        if name.startswith("decode"):
            return ceilings.floor(*least_decode(llm, case.texts, case.cached))
        return ceilings.floor(*least_prefill(llm, case.texts[0][:-1], case.cached))

    def report(cases: dict[str, Timed]) -> dict[str, Any]:
        floors = {name: floor(name, case) for name, case in cases.items()}
        return {"version": dsv2.__version__, "settings": settings, "ceilings": vars(ceilings), "floors": floors}

    return generate, report


def start_vllm(folder: Path, work: Workload, extra: dict[str, Any]) -> tuple[Generate, Report]:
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

    return generate, lambda cases: {"version": version("vllm"), "settings": settings}


ENGINES = {"dsv2": start_dsv2, "vllm": start_vllm}


def measure(generate: Generate, work: Workload, vocabulary: int) -> dict[str, Timed]:
    """Each case runs once before it is timed. A first token's prompt is new, apart from what the case says is cached.

    A step is the time for a long answer less that for one token, over the steps between. Both find their prompts in the
    prefix cache, so that a long prefill's jitter does not drown the difference.
    """
    random = np.random.default_rng(0)

    def draw(length: int) -> list[int]:
        return random.integers(vocabulary, size=length).tolist()

    def run(prompts: list[list[int]], count: int) -> tuple[float, list[list[int]]]:
        start = time.perf_counter()
        answers = generate(prompts, count)
        elapsed = time.perf_counter() - start
        if [len(answer) for answer in answers] != [count] * len(prompts):
            sys.exit(f"error: the engine did not give {count} tokens for each of {len(prompts)} prompts")
        return elapsed, list(map(list.__add__, prompts, answers))

    def cached(prompts: list[list[int]], count: int) -> float:
        run(prompts, 1)  # The last answers may have evicted the prompts' ends.
        return run(prompts, count)[0]

    def step(batch: int) -> Timed:
        prompts = [draw(work.context) for _ in range(batch)]
        _, texts = run(prompts, 1 + work.steps)
        extra = [cached(prompts, 1 + work.steps) - cached(prompts, 1) for _ in range(REPEATS)]
        return Timed(statistics.median(extra) / work.steps, texts, work.context)

    def first_token(length: int, cached: int = 0) -> Timed:
        prefix = draw(cached)
        runs = [run([prefix + draw(length)], 1) for _ in range(2 + REPEATS)][2:]  # The first only fills the cache.
        return Timed(statistics.median(seconds for seconds, _ in runs), runs[-1][1], cached)

    cases = {f"decode {batch}x{work.context}": step(batch) for batch in work.batches}
    cases |= {f"prefill {length}": first_token(length) for length in work.lengths}
    shortest = min(work.lengths)
    return cases | {f"prefill {shortest} after {work.cached}": first_token(shortest, work.cached)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload", type=json.loads)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("output", type=Path)  # vLLM logs to the standard output.
    args = parser.parse_args()
    config, work = json.loads((args.folder / "config.json").read_bytes()), Workload(*args.workload)
    generate, report = ENGINES[args.engine](args.folder, work, args.settings)
    cases = measure(generate, work, config.get("text_config", config)["vocab_size"])
    firsts = [case.cached if name.startswith("decode") else -1 for name, case in cases.items()]
    measured = {
        "seconds": {name: case.seconds for name, case in cases.items()},
        "first_tokens": [text[at] for case, at in zip(cases.values(), firsts, strict=True) for text in case.texts],
    }
    args.output.write_text(json.dumps(report(cases) | measured), encoding="utf-8")


if __name__ == "__main__":
    main()
