"""What the commands that run a model share: opening it, and reporting on the run. Importing this imports JAX."""

import re
import time
from pathlib import Path

from dsv2.checkpoint import open_checkpoint
from dsv2.cli.terminal import notice, show
from dsv2.engine.answer import Answer
from dsv2.engine.completion import Completion
from dsv2.engine.engine import Engine
from dsv2.engine.intake import Intake
from dsv2.engine.sampling import Sampling
from dsv2.model import Model
from dsv2.model.sharding import parse_mesh
from dsv2_kernels.routing import RoutePolicy
from dsv2_platforms import kernels_used


class Session:
    """Opening reads only the small files, so that a bad prompt is refused before the weights are fetched."""

    def __init__(
        self,
        source: str | None,
        *,
        dtype: str | None,
        mesh: str | None,
        route: str | None,
        tokenizer: Path | None,
        chat_template: Path | None = None,
    ) -> None:
        self._dtype, self.mesh, self._route = dtype, parse_mesh(mesh), RoutePolicy.parse(route)
        self._checkpoint = checkpoint = open_checkpoint(source)
        if checkpoint.notice:
            notice(checkpoint.notice)
        assets = checkpoint.assets.with_files(tokenizer, chat_template)
        self.intake = Intake(checkpoint.config, assets, self._route, self.mesh)
        # Base models ship chat templates too, so only the name tells them apart.
        named = re.search(r"(?i)[-_](chat|instruct)(?![a-z])", Path(checkpoint.name).name)
        self.made_for_chat = bool(
            named and (assets.chat_template or assets.settings("tokenizer_config").get("chat_template"))
        )
        self._load_seconds = 0.0

    def sampling(self, *values: object) -> Sampling:
        names = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
        return self.intake.sampling(dict(zip(names, values, strict=True)))

    def load(self) -> Model:
        start = time.perf_counter()
        model = self._checkpoint.load(dtype=self._dtype, mesh=self.mesh, route=self._route)
        self._load_seconds = time.perf_counter() - start
        return model

    def engine(self, max_batch: int | None = None) -> Engine:
        return Engine(self.load(), self.intake.context, max_batch=max_batch)

    def report(self, engine: Engine) -> None:
        notice(f"start-up: {self._load_seconds:.1f} s loading, {engine.compile_seconds:.1f} s compiling")
        report_kernels()


def report_kernels() -> None:
    served: dict[str, list[str]] = {}
    for operation, candidates in sorted(kernels_used().items()):
        for candidate in candidates:
            served.setdefault(candidate, []).append(operation)
    notice("kernels: " + "; ".join(f"{name} for {', '.join(served[name])}" for name in sorted(served)))


def speed(done: Completion) -> str:
    computed, new = done.prompt_tokens - done.cached_tokens, len(done.token_ids) - 1
    text = f"prefill: {computed:,} tokens, {computed / done.prefill_seconds:,.1f} tokens/s"
    if done.cached_tokens:
        text += f" ({done.cached_tokens:,} more were cached)"
    if new:
        text += f"; decode: {new:,} tokens, {new / done.decode_seconds:,.1f} tokens/s"
    return text + ("; cut short by --max-tokens or the context" if done.finish_reason == "length" else "")


def show_stream(engine: Engine, answer: Answer) -> Completion:
    pieces = engine.stream(answer)
    try:
        for piece in pieces:
            show(piece, end="")
    finally:
        pieces.close()
        show("")
    return answer.completion()
