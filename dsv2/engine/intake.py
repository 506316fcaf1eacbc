"""Turns what a caller brings into checked requests. It needs no weights, so it can refuse before they are loaded."""

import random
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from dsv2.config import Config
from dsv2.engine.answer import Answer
from dsv2.engine.hosts import from_every_host
from dsv2.engine.sampling import Sampling, is_integer
from dsv2.errors import Error
from dsv2.text import Assets, Tokenizer, generation_defaults
from dsv2_kernels.routing import Route, RoutePolicy

CHARACTERS_PER_TOKEN = 32  # No prose comes near this, so a longer text is refused without being tokenised.

type Messages = Sequence[Mapping[str, Any]]
type Prompt = str | Sequence[int] | Messages | Mapping[str, Any]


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
        self._tokenizer = None if assets.tokenizer is None else Tokenizer(assets)
        self._dense_limit = config.indexer.topk if config.indexer and route.force is Route.DENSE else None
        given = generation_defaults(assets)
        self.defaults = Sampling(
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            stop_tokens=frozenset(given.stop_tokens),
        )
        self._seeds = random.Random(from_every_host(secrets.randbits(64), mesh)[0])

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer or Tokenizer(self._assets)  # Which refuses, and says how to supply one.

    def sampling(self, settings: Mapping[str, Any], base: Sampling | None = None) -> Sampling:
        sampling = (base or self.defaults).updated(settings, self._vocabulary)
        if sampling.stop and self._tokenizer is None:
            raise Error("stop needs a tokenizer, and this model has none. Give one, or use stop_tokens.")
        return sampling

    def answer(self, prompt: Any, sampling: Sampling) -> Answer:
        """`prompt` is text, ids, messages, or a row: a mapping with "prompt" or "messages" and its own settings."""
        if isinstance(prompt, Mapping):
            given = [key for key in ("prompt", "messages") if prompt.get(key) is not None]
            if len(given) != 1:
                raise Error(f'A row needs either "prompt" or "messages", and has {"both" if given else "neither"}.')
            sampling = self.sampling({k: v for k, v in prompt.items() if k not in ("prompt", "messages")}, sampling)
            tokens = self._plain(prompt["prompt"]) if given == ["prompt"] else self._chat(prompt["messages"])
        else:
            tokens = self._chat(prompt) if is_conversation(prompt) else self._plain(prompt)
        max_length = min(len(tokens) + sampling.max_tokens, self.context + 1)
        if self._dense_limit is not None and max_length - 1 > self._dense_limit:
            raise Error(
                f"The dense route is forced, but the prompt and max_tokens come to {max_length - 1:,} tokens and this "
                f"model attends to its top {self._dense_limit:,} only. Force masked or mqa, or no route."
            )
        seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        return Answer(tokens, max_length, sampling, seed, self._tokenizer)

    def _plain(self, prompt: Any) -> list[int]:
        if hasattr(prompt, "__array__"):
            prompt = np.asarray(prompt).tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise Error(f"A prompt must be text or a list of token ids, not {type(prompt).__name__}.")
        if not prompt:
            raise Error("The prompt is empty.")
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self._checked(self.tokenizer.encode(prompt))
        return self._checked(prompt)

    def _chat(self, messages: Any) -> list[int]:
        if is_conversation(messages):
            self._check_characters(sum(len(str(m.get("content"))) for m in messages if isinstance(m, Mapping)))
        return self._checked(self.tokenizer.encode_chat(messages))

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
            if strangers := [token for token in ids if not is_integer(token)]:
                raise Error(f"Token ids must be integers, not {strangers[0]!r:.40}.")
            ids = list(map(int, ids))
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocabulary:
                raise Error(f"The token id {token} is outside the vocabulary, 0 to {self._vocabulary - 1}.")
        return ids


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping) and "role" in prompt[0]
