"""Turns what a caller brings into checked requests. It needs no weights, so it can refuse before they are loaded."""

import random
import secrets
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
from jax.sharding import Mesh

from dsv2.config import Config
from dsv2.engine.hosts import from_every_host
from dsv2.engine.request import Matcher, Request, Sampling
from dsv2.errors import Error
from dsv2.llm.settings import Options, is_integer
from dsv2.text import Assets, Tokenizer, generation_defaults
from dsv2_kernels.routing import Route, RoutePolicy

CHARACTERS_PER_TOKEN = 32  # No prose comes near this, so a longer text is refused without being tokenised.


@dataclass(frozen=True)
class Prepared:
    """A prompt that has been checked and tokenised, with its settings."""

    prompt_ids: list[int] = field(repr=False)
    max_length: int
    options: Options
    is_chat: bool = False
    grammar: str | None = field(default=None, repr=False)
    score_from: int | None = None

    @property
    def n(self) -> int:
        return self.options.n


type Messages = Sequence[Mapping[str, Any]]
type Prompt = str | Sequence[int] | Messages | Mapping[str, Any] | Prepared


class Intake:
    def __init__(
        self, config: Config, assets: Assets, route: RoutePolicy, mesh: Mesh | None, max_context: int | None = None
    ) -> None:
        self.context = config.max_position_embeddings
        if max_context is not None:
            if not is_integer(max_context) or not 1 <= max_context <= self.context:
                raise Error(f"max_context must be a whole number from 1 to {self.context:,}, not {max_context!r}.")
            self.context = int(max_context)
        self._assets, self._vocabulary = assets, config.vocab_size
        self.tokenizer_if_any = Tokenizer(assets) if assets.has_tokenizer else None
        self._dense_limit = config.indexer.topk if config.indexer and route.force is Route.DENSE else None
        given = generation_defaults(assets)
        self.defaults = Options(
            Sampling(given.temperature, given.top_k, given.top_p, stop_tokens=frozenset(given.stop_tokens))
        )
        self._seeds = random.Random(from_every_host(secrets.randbits(64), mesh)[0])

    @property
    def tokenizer(self) -> Tokenizer:
        return self.tokenizer_if_any or Tokenizer(self._assets)  # Which refuses, and says how to supply one.

    def options(self, settings: Mapping[str, Any], base: Options | None = None) -> Options:
        options = (base or self.defaults).updated(settings, self._vocabulary)
        if options.stop_strings and self.tokenizer_if_any is None:
            raise Error("stop needs a tokenizer, and this model has none. Give one, or use stop_tokens.")
        return options

    def prepare(self, prompt: Any, options: Options) -> Prepared:
        """`prompt` is text, ids, messages, or a row: a mapping with "prompt" or "messages" and its own settings."""
        if isinstance(prompt, Prepared):
            if options is not self.defaults:
                raise Error("A prepared prompt keeps the settings that prepare was given, and takes no others.")
            return prompt
        if isinstance(prompt, Mapping):
            given = [key for key in ("prompt", "messages") if prompt.get(key) is not None]
            if len(given) != 1:
                raise Error(f'A row needs either "prompt" or "messages", and has {"both" if given else "neither"}.')
            options = self.options({k: v for k, v in prompt.items() if k not in ("prompt", "messages")}, options)
            prompt, is_chat = prompt[given[0]], given == ["messages"]
        else:
            is_chat = is_conversation(prompt)
        tokens = self._checked(self._chat(prompt, options) if is_chat else self._plain(prompt, options))
        grammar = None
        if options.response_format is not None or options.tools or options.tool_choice is not None:
            grammar = self.tokenizer.grammar(
                tokens, options.response_format, options.tools, options.tool_choice, is_chat=is_chat
            )
        max_length = self._routable(min(len(tokens) + options.max_tokens, self.context + 1))
        score_from = None if options.sampling.prompt_logprobs is None else 1
        return Prepared(tokens, max_length, options, is_chat, grammar, score_from)

    def prepare_score(self, context: Any, continuation: Any) -> Prepared:
        """Two texts are tokenised as one, since that is how the model saw text. A token across the join is scored."""
        if isinstance(continuation, str):
            self._check_characters(len(continuation))
        else:
            continuation = self.in_vocabulary(_listed(continuation, "A continuation"))
        before: Sequence[int]
        if isinstance(context, str):
            self._check_characters(len(context))
            before = self.tokenizer.encode(context)
        else:
            before = self._chat(context, self.defaults) if is_conversation(context) else _listed(context, "A context")
        if not before:
            raise Error("The context is empty, and the first token of a text has no probability.")
        whole, start = [], 0
        if isinstance(context, str) and isinstance(continuation, str):
            whole = self.tokenizer.encode(context + continuation)
            start = sum(takewhile(bool, map(eq, before, whole)))
        if not start:
            after = self.tokenizer.encode(continuation, bos=False) if isinstance(continuation, str) else continuation
            whole, start = [*before, *after], len(before)
        if len(whole) > self.context + 1:  # The last token is only predicted.
            raise Error(f"Together they have {len(whole):,} tokens, more than the context of {self.context:,}.")
        options = Options(Sampling(prompt_logprobs=1), max_tokens=0)
        return Prepared(self.in_vocabulary(whole), self._routable(len(whole)), options, score_from=start)

    def requests(self, prepared: Prepared) -> list[Request]:
        """One for each of its answers. The first has the caller's seed, and the others' are drawn from that."""
        options = prepared.options
        seeds = [self._seeds.getrandbits(64) if options.seed is None else options.seed]
        if options.n > 1:
            more = random.Random(seeds[0])
            seeds += [more.getrandbits(64) for _ in range(options.n - 1)]
        return [
            Request(
                prepared.prompt_ids, prepared.max_length, options.sampling, seed, prepared.score_from, prepared.grammar
            )
            for seed in seeds
        ]

    def matcher(self, request: Request) -> Matcher:
        assert request.grammar is not None
        return self.tokenizer.matcher(request.grammar, self._vocabulary, request.sampling.stop_tokens)

    def encode(self, prompt: Any, options: Options) -> list[int]:
        if isinstance(prompt, str):
            _refuse_template_settings(options, is_text=True)
            return self.tokenizer.encode(prompt)
        return self.tokenizer.encode_chat(
            prompt,
            tools=options.tools,
            chat_template_kwargs=options.chat_template_kwargs,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
        )

    def _plain(self, prompt: Any, options: Options) -> Sequence[Any]:
        if not len(prompt := _listed(prompt, "A prompt")):
            raise Error("The prompt is empty.")
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self.encode(prompt, options)
        _refuse_template_settings(options, is_text=False)
        return prompt

    def _chat(self, messages: Any, options: Options) -> list[int]:
        if is_conversation(messages):
            self._check_characters(sum(len(str(m.get("content"))) for m in messages if isinstance(m, Mapping)))
        return self.encode([] if isinstance(messages, str) else messages, options)

    def _routable(self, max_length: int) -> int:
        if self._dense_limit is not None and max_length - 1 > self._dense_limit:
            raise Error(
                f"The dense route is forced, but the prompt and max_tokens come to {max_length - 1:,} tokens and this "
                f"model attends to its top {self._dense_limit:,} only. Force masked or mqa, or no route."
            )
        return max_length

    def _check_characters(self, count: int) -> None:
        if count > CHARACTERS_PER_TOKEN * self.context:
            raise Error(f"The prompt has {count:,} characters, far more than the context of {self.context:,} tokens.")

    def _checked(self, tokens: Sequence[Any]) -> list[int]:
        if len(tokens) > self.context:
            raise Error(f"The prompt has {len(tokens):,} tokens, more than the context of {self.context:,}.")
        if not tokens:
            raise Error("The prompt is empty: the tokenizer finds no token in it.")
        return self.in_vocabulary(tokens)

    def in_vocabulary(self, tokens: Sequence[Any]) -> list[int]:
        ids = list(tokens)
        if set(map(type, ids)) - {int}:
            ids = [token.item() if getattr(token, "shape", None) == () else token for token in ids]
            if others := [token for token in ids if not is_integer(token)]:
                raise Error(f"Token ids must be integers, not {others[0]!r:.40}.")
            ids = list(map(int, ids))
        with suppress(OverflowError):  # Of a negative id, or a huge one.
            if np.asarray(array("I", ids)).max(initial=0) < self._vocabulary:
                return ids
        token = next(token for token in ids if not 0 <= token < self._vocabulary)
        raise Error(f"The token id {token} is outside the vocabulary, 0 to {self._vocabulary - 1}.")


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping) and "role" in prompt[0]


def _listed(tokens: Any, what: str) -> Sequence[Any]:
    if hasattr(tokens, "__array__"):
        tokens = np.asarray(tokens).tolist()
    if not isinstance(tokens, Sequence) or isinstance(tokens, bytes | bytearray):
        raise Error(f"{what} must be text or a list of token ids, not {type(tokens).__name__}.")
    return tokens


def _refuse_template_settings(options: Options, *, is_text: bool) -> None:
    """With ids, which may have come from `LLM.encode`, tools still serve to constrain and to parse the answer."""
    given = {
        "tools": is_text and options.tools,
        "chat_template_kwargs": options.chat_template_kwargs,
        "continue_final_message": options.continue_final_message,
    }
    for name in filter(given.get, given):
        raise Error(
            f"{name} is for the chat template, so it needs messages, and this prompt is continued as it stands."
        )
