"""What the commands that run a model share: opening it, and reporting on the run. Importing this imports JAX."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import jax

from dsv2.checkpoint import open_checkpoint
from dsv2.cli.terminal import notice, show
from dsv2.engine.hosts import from_first_host
from dsv2.errors import Error
from dsv2.llm import LLM, Completion, Prepared
from dsv2.text import made_for_chat
from dsv2_platforms import kernels_used

_LLM_ARGUMENTS = (
    *("dtype", "quantize", "adapter", "mesh", "route", "tokenizer", "chat_template"),
    *("max_context", "max_batch", "step_tokens", "cache_tokens", "cache_dtype"),
)


class Session:
    """The `LLM` that a command's flags describe. It can refuse a prompt before `load` fetches the weights."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        checkpoint = open_checkpoint(flags["model"]).as_stored()
        if checkpoint.notice:
            notice(checkpoint.notice)
        self.name, self.made_for_chat = checkpoint.name, made_for_chat(checkpoint.name, checkpoint.assets)
        self.llm = LLM(checkpoint, lazy=True, **{name: flags[name] for name in _LLM_ARGUMENTS if name in flags})
        self._load_seconds = 0.0

    def load(self) -> LLM:
        start = time.perf_counter()
        _ = self.llm.model
        self._load_seconds += time.perf_counter() - start
        return self.llm

    def report(self) -> None:
        notice(f"start-up: {self._load_seconds:.1f} s loading, {self.llm.compile_seconds:.1f} s compiling")
        served: dict[str, list[str]] = {}
        for operation, candidates in sorted(kernels_used().items()):
            for candidate in candidates:
                served.setdefault(candidate, []).append(operation)
        notice("kernels: " + "; ".join(f"{name} for {', '.join(served[name])}" for name in sorted(served)))


@contextmanager
def refusing_together() -> Iterator[None]:
    """For what the first host alone can refuse. The others would otherwise wait for it in their next collective."""
    if jax.process_count() == 1:
        yield
        return
    try:
        yield
    except Error as error:
        from_first_host([str(error)])
        raise
    if reasons := from_first_host([]):
        raise Error(f"On the first host: {reasons[0]}")


def speed(done: Completion) -> str:
    computed, new = done.prompt_tokens - done.cached_tokens, len(done.token_ids) - 1
    text = f"prefill: {computed:,} tokens"
    if done.prefill_seconds:  # Nothing runs when a prompt of one token is only scored.
        text += f", {computed / done.prefill_seconds:,.1f} tokens/s"
    if done.cached_tokens:
        text += f" ({done.cached_tokens:,} more were cached)"
    if new > 0:
        text += f"; decode: {new:,} tokens, {new / done.decode_seconds:,.1f} tokens/s"
    return text + ("; cut short by --max-tokens or the context" if done.finish_reason == "length" else "")


def show_stream(llm: LLM, job: Prepared) -> Completion:
    try:
        with closing(llm.deltas(job)) as deltas:
            for delta in deltas:
                show(delta.text, end="")
    finally:
        show("")
    assert delta.completion is not None
    return delta.completion


def as_fields(done: Completion) -> dict[str, Any]:
    """A completion for JSON, without the fields that were not asked for or would only repeat its text."""
    fields = {name: getattr(done, name) for name in ("text", "finish_reason", "prompt_tokens", "token_ids", "logprobs")}
    for name in ("top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        if (value := getattr(done, name)) is not None:
            fields[name] = value
    if done.content != done.text:
        fields |= {"content": done.content, "reasoning": done.reasoning, "tool_calls": done.tool_calls}
    return fields


def show_json(done: Completion) -> None:
    timing = {name: getattr(done, name) for name in ("cached_tokens", "prefill_seconds", "decode_seconds")}
    show(json.dumps(as_fields(done) | timing))
