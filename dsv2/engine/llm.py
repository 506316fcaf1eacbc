"""`dsv2.LLM`: text in, text out."""

from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dsv2.checkpoint import open_checkpoint
from dsv2.engine.completion import Completion
from dsv2.engine.engine import Engine
from dsv2.engine.intake import Intake, Messages, Prompt, is_conversation
from dsv2.engine.sampling import Settings, is_integer
from dsv2.errors import Error
from dsv2.model import Model
from dsv2.model.sharding import parse_mesh
from dsv2.text import Assets
from dsv2_kernels.routing import RoutePolicy


class LLM:
    """Generates with a hub id, a folder or a `Model`; with none of them, with the small default model.

    `dtype`, `mesh` and `route` are those of `dsv2.load`. `tokenizer` and `chat_template` are files that replace the
    checkpoint's. `max_context` bounds the tokens of a prompt and its answer, `max_batch` the requests that run at once,
    and `step_tokens` a prefill step. `cache_tokens` fixes the cache's size, which otherwise grows with the work.

    Every method takes the same settings: `max_tokens` (256), `temperature`, `top_k`, `top_p` and `stop_tokens` (the
    checkpoint's), `seed`, and `stop` strings. Changes to `model` take effect in the next call.
    """

    def __init__(
        self,
        model: str | Path | Model | None = None,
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
    ) -> None:
        sizes = {"max_batch": max_batch, "step_tokens": step_tokens, "cache_tokens": cache_tokens}
        for name, size in sizes.items():
            if size is not None and not (is_integer(size) and size >= 1):
                raise Error(f"{name} must be a whole number, at least 1, not {size!r}.")
        source = model if isinstance(model, Model) else open_checkpoint(model)
        policy = model.route if isinstance(model, Model) and route is None else RoutePolicy.parse(route)
        assets = (source.assets or Assets()).with_files(tokenizer, chat_template)
        placed = source.mesh if isinstance(source, Model) else parse_mesh(mesh)
        self._intake = Intake(source.config, assets, policy, placed, max_context)
        if isinstance(source, Model):
            _check_unchanged(source, dtype, mesh)
        else:
            source = source.load(dtype=dtype, mesh=placed, route=policy)
        if tokenizer is not None or chat_template is not None:
            source.assets = assets  # So that `save` keeps them.
        self._engine = Engine(source, self._intake.context, route=None if route is None else policy, **sizes)

    @property
    def model(self) -> Model:
        return self._engine.model

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids that end an answer, unless a call gives its own."""
        return self._intake.defaults.stop_tokens

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, for taking out of a measurement."""
        return self._engine.compile_seconds

    def generate(self, prompts: Iterable[Prompt] | Prompt, **settings: Unpack[Settings]) -> list[Completion]:
        """One completion for each prompt, in order. All are checked before any is run.

        A prompt is text, token ids, a list of chat messages, or a row with settings of its own, such as
        `{"prompt": "Hi", "seed": 3}` or `{"messages": [...], "max_tokens": 8}`.
        """
        sampling, answers = self._intake.sampling(settings), []
        for number, prompt in enumerate(prompts := _as_list(prompts)):
            try:
                answers.append(self._intake.answer(prompt, sampling))
            except Error as error:
                raise Error(f"prompts[{number}]: {error}" if len(prompts) > 1 else str(error)) from None
        return self._engine.complete(answers) if answers else []

    def chat(self, messages: Messages, **settings: Unpack[Settings]) -> Completion:
        """The assistant's next turn. Earlier turns that are still in the cache are not computed again."""
        return self.generate([{"messages": messages}], **settings)[0]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Generator[str, None, Completion]:
        """The answer to one prompt or conversation, in pieces of whole characters. It may be dropped at any point."""
        _ = self._intake.tokenizer  # There is no text without one.
        return self._engine.stream(self._intake.answer(prompt, self._intake.sampling(settings)))

    def encode(self, prompt: str | Messages) -> list[int]:
        """The ids that `generate` makes of a text or a conversation, however long."""
        tokenizer = self._intake.tokenizer
        return tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of these ids, without special tokens."""
        if not isinstance(token_ids, Iterable):
            raise Error(f"decode takes a list of token ids, not {type(token_ids).__name__}.")
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        return self._intake.tokenizer.decode(self._intake.in_vocabulary(ids if isinstance(ids, list) else [ids]))

    def warm_up(self) -> None:
        """Compiles every shape, in parallel. After this, no prompt and no setting compiles anything."""
        self._engine.warm_up()

    def __repr__(self) -> str:
        return f"LLM({self.model.config.model_type}, {self.model.dtype}, max_context={self._intake.context})"


def _as_list(prompts: Any) -> list[Any]:
    """A lone prompt is a batch of one, never a batch of its characters or ids."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [listed] if listed and (is_integer(listed[0]) or is_conversation(listed)) else listed


def _check_unchanged(model: Model, dtype: DTypeLike | None, mesh: Mesh | str | None) -> None:
    """Converting would make a second copy of the weights, which later changes to the model would not reach."""
    try:
        same_dtype = dtype is None or jnp.dtype(dtype) == model.dtype
    except TypeError:
        same_dtype = False
    if not same_dtype:
        raise Error(f"dtype is {dtype!r}, but this model is {model.dtype}. Give dtype to dsv2.load or dsv2.Model.")
    if mesh is not None and parse_mesh(mesh) != model.mesh:
        raise Error("mesh is not the one that this model lies on. Give mesh to dsv2.load or dsv2.Model.")
