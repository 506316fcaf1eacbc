"""`dsv2.LLM`: text in, text out."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv2.checkpoint import Checkpoint, open_checkpoint
from dsv2.checkpoint.formats import check_quantize
from dsv2.engine.compiler import use_persistent_cache
from dsv2.engine.engine import Engine, Stats
from dsv2.engine.loop import Loop
from dsv2.errors import Error
from dsv2.llm.answer import Answer
from dsv2.llm.call import Call, in_order, named, progress, progress_async
from dsv2.llm.completion import Completion, Delta, Score
from dsv2.llm.intake import Intake, Messages, Prepared, Prompt, is_conversation
from dsv2.llm.settings import Options, Settings, is_integer
from dsv2.model import Model
from dsv2.model.sharding import parse_mesh
from dsv2.text import Assets, Tokenizer
from dsv2_kernels.cache_format import check_cache_dtype
from dsv2_kernels.routing import RoutePolicy

FULL_BATCH_TOKENS = 2048  # For each request, in the cache that `warm_up(full_batch=True)` makes.

type Prompts = Iterable[Prompt] | Prompt


class LLM:
    """Generates with a hub id, a folder or a `Model`; with none of them, with the small default model.

    `dtype`, `quantize`, `adapter`, `mesh` and `route` are those of `dsv2.load`. `tokenizer` and `chat_template` are
    files that replace the checkpoint's. `max_context` bounds the tokens of a prompt and its answer, `max_batch` the
    requests that run at once, and `step_tokens` a prefill step. `cache_tokens` fixes the cache's size, which otherwise
    grows with the work, and `cache_dtype="fp8"` rounds its latents to 8 bits. With `lazy`, the weights are loaded only
    when they are first needed.

    Every method takes the same settings, which `dsv2.llm.Settings` lists. Calls from any threads and asyncio tasks are
    batched together. Changes to `model` take effect in the next call.
    """

    def __init__(
        self,
        model: str | Path | Model | Checkpoint | None = None,
        *,
        dtype: DTypeLike | None = None,
        mesh: Mesh | str | None = None,
        route: str | Path | None = None,
        tokenizer: str | Path | None = None,
        chat_template: str | Path | None = None,
        max_context: int | None = None,
        max_batch: int | None = None,
        step_tokens: int | None = None,
        cache_tokens: int | None = None,
        quantize: str | None = None,
        adapter: str | Path | None = None,
        lazy: bool = False,
        cache_dtype: str | None = None,
    ) -> None:
        sizes = {"max_batch": max_batch, "step_tokens": step_tokens, "cache_tokens": cache_tokens}
        for name, size in sizes.items():
            if size is not None and not (is_integer(size) and size >= 1):
                raise Error(f"{name} must be a whole number, at least 1, not {size!r}.")
        check_quantize(quantize)
        check_cache_dtype(cache_dtype)
        source = model if isinstance(model, Model | Checkpoint) else open_checkpoint(model)
        policy = model.route if isinstance(model, Model) and route is None else RoutePolicy.parse(route)
        assets = (source.assets or Assets()).with_files(tokenizer, chat_template)
        placed = source.mesh if isinstance(source, Model) else parse_mesh(mesh)
        self._intake = intake = Intake(source.config, assets, policy, placed, max_context)
        if isinstance(source, Model):
            _check_unchanged(source, dtype, mesh, quantize, adapter)
        else:
            source = source.with_adapter(adapter)

        def start() -> Loop:
            use_persistent_cache()
            loaded = source
            if isinstance(loaded, Checkpoint):
                loaded = loaded.load(dtype=dtype, mesh=placed, route=policy, quantize=quantize)
            if tokenizer is not None or chat_template is not None:
                loaded.assets = assets  # So that `save` keeps them.
            forced = None if route is None else policy
            return Loop(Engine(loaded, intake.context, intake.matcher, route=forced, cache_dtype=cache_dtype, **sizes))

        self._cache_dtype = cache_dtype
        self._start, self._starting = start, threading.Lock()
        self._started = None if lazy else start()

    @property
    def model(self) -> Model:
        return self._loop.engine.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._intake.tokenizer

    @property
    def max_context(self) -> int:
        return self._intake.context

    @property
    def cache_dtype(self) -> str | None:
        return self._cache_dtype

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids that end an answer, unless a call gives its own."""
        return self._intake.defaults.sampling.stop_tokens

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, for taking out of a measurement."""
        return self._started.engine.compile_seconds if self._started else 0.0

    def generate(self, prompts: Prompts, **settings: Unpack[Settings]) -> list[Completion]:
        """One completion for each prompt, or `n` in a row, in order. All are checked before any is run.

        A prompt is text, token ids, a list of chat messages, or a row with settings of its own, such as
        `{"prompt": "Hi", "seed": 3}` or `{"messages": [...], "max_tokens": 8}`.
        """
        with closing(self._progress(self._prepare_all(prompts, settings))) as answers:
            done = {answer.index: answer.completion() for answer in answers if answer.ended}
        return [done[index] for index in range(len(done))]

    def chat(self, messages: Messages, **settings: Unpack[Settings]) -> Completion:
        """The assistant's next turn. Earlier turns that are still in the cache are not computed again."""
        return self.generate(self._prepare_one({"messages": messages}, settings))[0]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Generator[str, None, Completion]:
        """The answer to one prompt or conversation, in pieces of whole characters. It may be dropped at any point."""

        def pieces(prepared: Prepared) -> Generator[str, None, Completion]:
            with closing(self._progress([prepared])) as answers:
                for answer in answers:
                    yield from filter(None, answer.new_pieces())
            return answer.completion()

        return pieces(self._prepare_one(prompt, settings))

    def deltas(self, prompts: Prompts, **settings: Unpack[Settings]) -> Generator[Delta, None, None]:
        """What `generate` gives, as it comes: tokens, text and its parsed parts, and at last each completion."""

        def deltas(prepared: list[Prepared]) -> Generator[Delta, None, None]:
            with closing(self._progress(prepared)) as answers:
                yield from map(Answer.delta, answers)

        return deltas(self._prepare_all(prompts, settings))

    def results(
        self, prompts: Iterable[Prompt | Error] | Prompt, **settings: Unpack[Settings]
    ) -> Generator[list[Completion] | Error, None, None]:
        """For each prompt in turn, its `n` completions, or the error that stopped it and no other.

        It reads on only while fewer than two batches are unfinished, so `prompts` may be as long as you like. An error
        among them is passed on.
        """
        options = self._intake.options(settings)
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | Sequence | np.ndarray | jax.Array):
            prompts = _as_list(prompts)

        def prepared(prompts: Iterable[Any]) -> Iterator[Prepared | Error]:
            for prompt in prompts:
                try:
                    yield prompt if isinstance(prompt, Error) else self._prepare(prompt, options)
                except Error as error:
                    yield error

        return in_order(Call(self._loop, self._intake), prepared(prompts), 2 * self._loop.engine.buckets.limits.batch)

    def score(
        self,
        contexts: Iterable[str | Sequence[int] | Messages] | str,
        continuations: Iterable[str | Sequence[int]] | str,
    ) -> list[Score]:
        """How likely each continuation is after its context. Pairs that have a context in common share its pages."""
        before, after = _as_list(contexts), _as_list(continuations)
        if len(before) != len(after):
            raise Error(f"score needs one continuation for each context, not {len(after):,} for {len(before):,}.")
        pairs = _each("pairs", [partial(self._intake.prepare_score, *pair) for pair in zip(before, after, strict=True)])
        with closing(self._progress(pairs, "pairs")) as answers:
            done = {answer.index: answer.score() for answer in answers}
        return [done[index] for index in range(len(done))]

    async def agenerate(self, prompts: Prompts, **settings: Unpack[Settings]) -> list[Completion]:
        """`generate` for asyncio. Cancelling it aborts its requests."""
        async with aclosing(self._progress_async(partial(self._prepare_all, prompts, settings))) as answers:
            done = {answer.index: answer.completion() async for answer in answers if answer.ended}
        return [done[index] for index in range(len(done))]

    async def astream(self, prompt: Prompt, **settings: Unpack[Settings]) -> AsyncGenerator[str, None]:
        """`stream` for asyncio."""
        async with aclosing(self._progress_async(lambda: [self._prepare_one(prompt, settings)])) as answers:
            async for answer in answers:
                for piece in filter(None, answer.new_pieces()):
                    yield piece

    async def adeltas(self, prompts: Prompts, **settings: Unpack[Settings]) -> AsyncGenerator[Delta, None]:
        """`deltas` for asyncio. A reader that comes late gets all that an answer has gained as one delta."""
        listed = _as_list(prompts)
        is_ready = all(isinstance(prompt, Prepared) for prompt in listed)
        async with aclosing(self._progress_async(partial(self._prepare_all, listed, settings), is_ready)) as answers:
            async for answer in answers:
                yield answer.delta()

    def prepare(self, prompt: Prompt, **settings: Unpack[Settings]) -> Prepared:
        """Checks and tokenises a prompt without running it. The result serves as a prompt, and keeps its settings."""
        return self._prepare(prompt, self._intake.options(settings))

    def check(self, **settings: Unpack[Settings]) -> None:
        """Refuses settings that are out of range, whatever the prompt."""
        self._intake.options(settings)

    def encode(self, prompt: str | Messages, **settings: Unpack[Settings]) -> list[int]:
        """The ids that `generate` makes of a text or a conversation with these settings, however long."""
        return self._intake.encode(prompt, self._intake.options(settings))

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""
        if not isinstance(token_ids, Iterable):
            raise Error(f"decode takes a list of token ids, not {type(token_ids).__name__}.")
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        return self.tokenizer.decode(self._intake.in_vocabulary(ids if isinstance(ids, list) else [ids]))

    def warm_up(self, *, full_batch: bool = False) -> None:
        """Fixes the cache's size and compiles everything. After this, no prompt and no setting compiles anything.

        The cache holds the longest prompt. With `full_batch`, it also holds 2,048 tokens for each request of a batch.
        """
        batch = self._loop.engine.buckets.limits.batch if full_batch else 0
        self._loop.warm_up(max(self.max_context, batch * min(self.max_context, FULL_BATCH_TOKENS)))
        if tokenizer := self._intake.tokenizer_if_any:
            with suppress(Error):  # A tokenizer that grammars cannot use is refused when one is asked for.
                tokenizer.prepare_grammars()

    def stats(self) -> Stats:
        return self._started.stats() if self._started else Stats()

    def lead(self) -> AbstractContextManager[None]:
        """A block in which only the first host takes requests, while the others `follow`. With one, it does nothing."""
        return self._loop.lead()

    def follow(self) -> None:
        """On every host but the first: does this host's share of the first one's requests, until its block ends."""
        self._loop.follow()

    def __repr__(self) -> str:
        held = f"{self.model.config.model_type}, {self.model.dtype}" if self._started else "not loaded"
        return f"LLM({held}, max_context={self.max_context})"

    @property
    def _loop(self) -> Loop:
        if self._started is None:
            with self._starting:
                self._started = self._started or self._start()
        return self._started

    def _prepare(self, prompt: Any, options: Options) -> Prepared:
        prepared = self._intake.prepare(prompt, options)
        if self._started:
            self._started.engine.plan.check(min(len(prepared.prompt_ids), prepared.max_length - 1))
        return prepared

    def _prepare_all(self, prompts: Prompts, settings: Mapping[str, Any]) -> list[Prepared]:
        options = self._intake.options(settings)
        return _each("prompts", [partial(self._prepare, prompt, options) for prompt in _as_list(prompts)])

    def _prepare_one(self, prompt: Prompt, settings: Mapping[str, Any]) -> Prepared:
        """For the methods that give one answer's text."""
        _ = self.tokenizer  # There is no text without one.
        if (prepared := self._prepare(prompt, self._intake.options(settings))).n != 1:
            raise Error(f"n must be 1 here, not {prepared.n}. For several answers, use generate or deltas.")
        return prepared

    def _progress(self, prompts: list[Prepared], name: str = "prompts") -> Generator[Answer, None, None]:
        return progress(Call(self._loop, self._intake), prompts, name)

    async def _progress_async(
        self, prepare: Callable[[], list[Prepared]], is_ready: bool = False
    ) -> AsyncGenerator[Answer, None]:
        """Tokenising, templates, grammars and loading can take seconds, so they stay out of the event loop."""
        prompts = prepare() if is_ready else await asyncio.to_thread(prepare)
        loop = self._started or await asyncio.to_thread(lambda: self._loop)
        async with aclosing(progress_async(Call(loop, self._intake, asyncio.get_running_loop()), prompts)) as answers:
            async for answer in answers:
                yield answer


def _each(name: str, preparations: list[Callable[[], Prepared]]) -> list[Prepared]:
    prepared = []
    for number, prepare in enumerate(preparations):
        try:
            prepared.append(prepare())
        except Error as error:
            raise named(error, name, number, len(preparations)) from None
    return prepared


def _as_list(prompts: Any) -> list[Any]:
    """A lone prompt is a batch of one, never a batch of its characters or ids."""
    if isinstance(prompts, str | bytes | Mapping | Prepared) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    if not isinstance(listed, list):  # An array with no axes, which is refused as a number is.
        return [listed]
    return [listed] if listed and (is_integer(listed[0]) or is_conversation(listed)) else listed


def _check_unchanged(
    model: Model, dtype: DTypeLike | None, mesh: Mesh | str | None, quantize: str | None, adapter: str | Path | None
) -> None:
    """Converting would make a second copy of the weights, which later changes to the model would not reach."""
    try:
        same_dtype = dtype is None or jnp.dtype(dtype) == model.dtype
    except TypeError:
        same_dtype = False
    if not same_dtype:
        raise Error(f"dtype is {dtype!r}, but this model is {model.dtype}. Give dtype to dsv2.load or dsv2.Model.")
    for name, value in (("quantize", quantize), ("adapter", adapter)):
        if value is not None:
            raise Error(f"{name} applies while a checkpoint is read, and this model is loaded. Give it to dsv2.load.")
    if mesh is not None and parse_mesh(mesh) != model.mesh:
        raise Error("mesh is not the one that this model lies on. Give mesh to dsv2.load or dsv2.Model.")
