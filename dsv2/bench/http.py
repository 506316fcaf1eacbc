"""Mixed requests streamed over HTTP on loopback, against `LLM.generate` on requests of the same lengths."""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from dsv2.bench.clients import stream_all
from dsv2.bench.serving import mixed_rows
from dsv2.errors import Error
from dsv2.llm import LLM
from dsv2.model import Model
from dsv2.server.app import create_app
from dsv2.server.listener import Listener, bind
from dsv2.server.service import Service

_CLIENT_PROCESSES = 4


def http_against_generate(
    model: Model,
    count: int = 1000,
    rounds: int = 2,
    prompt: int = 2048,
    answer: int = 256,
    cache_dtype: str | None = None,
) -> dict[str, float]:
    """The medians of `rounds` turns each, after one of `generate` that compiles. No prompt is used twice."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _made_up_tokenizer(model.config.vocab_size, Path(folder))
        cache_tokens = min(count, 128) * (prompt + answer)  # A server's is fixed.
        llm = LLM(model, tokenizer=tokenizer, cache_tokens=cache_tokens, cache_dtype=cache_dtype)
    service, bound = Service(llm, "random", max_queue=count), bind("127.0.0.1", 0)
    port, chunks = bound.getsockname()[1], list[int]()

    def generate(rows: list[dict[str, Any]]) -> int:
        return sum(len(done.token_ids) for done in llm.generate(rows, temperature=0, stop_tokens=()))

    def over_http(rows: list[dict[str, Any]]) -> int:
        bodies = [row | {"temperature": 0, "ignore_eos": True} for row in rows]
        shares = [clients.submit(stream_all, port, bodies[i::_CLIENT_PROCESSES]) for i in range(_CLIENT_PROCESSES)]
        streams = [stream for share in shares for stream in share.result()]
        chunks.append(sum(received for _, received in streams))
        return sum(tokens for tokens, _ in streams)

    def speed(run: Callable[[list[dict[str, Any]]], int]) -> float:
        rows = mixed_rows(model.config.vocab_size, count, prompt, answer)
        start = time.perf_counter() - llm.compile_seconds
        tokens = run(rows)
        seconds = time.perf_counter() - llm.compile_seconds - start
        if tokens != (asked := sum(row["max_tokens"] for row in rows)):
            raise Error(f"{tokens:,} tokens came back, of {asked:,} that were asked for.")
        return tokens / seconds

    clients = ProcessPoolExecutor(_CLIENT_PROCESSES, multiprocessing.get_context("spawn"))
    with Listener(create_app(service), bound), clients:
        speed(generate)
        service.open()
        over_http(mixed_rows(model.config.vocab_size, _CLIENT_PROCESSES, 8, 4))  # Starts the processes.
        direct, served = zip(*((speed(generate), speed(over_http)) for _ in range(rounds)), strict=True)
    return {
        "requests": count,
        "generate_tokens_per_second": statistics.median(direct),
        "http_tokens_per_second": statistics.median(served),
        "share": statistics.median(served) / statistics.median(direct),
        "lowest_share": min(over / alone for over, alone in zip(served, direct, strict=True)),
        "chunks": statistics.median(chunks[1:]),
    }


def _made_up_tokenizer(size: int, folder: Path) -> Path:
    """Four-letter words, so that both sides pay for turning tokens into text as with a real model."""
    words = islice(product(ascii_lowercase, repeat=4), size)
    model = {"type": "BPE", "vocab": {"Ġ" + "".join(word): token for token, word in enumerate(words)}, "merges": []}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    parts = {"version": "1.0", "added_tokens": [], "model": model, "pre_tokenizer": byte_level, "decoder": byte_level}
    (path := folder / "tokenizer.json").write_text(json.dumps(parts))
    return path
