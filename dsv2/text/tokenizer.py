"""The tokenizer, and all that is built on it for one model: its chat template, output parser and grammars."""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from dsv2.errors import Error
from dsv2.files import Location
from dsv2.text.assets import Assets
from dsv2.text.calls import FORMS, THINK_CLOSE, THINK_OPEN, CallForm
from dsv2.text.chat import ChatTemplate
from dsv2.text.codec import Codec, JsonCodec
from dsv2.text.defaults import generation_defaults
from dsv2.text.grammar import GrammarWriter, Reasoning, answer_schema, chosen_tools
from dsv2.text.matcher import Grammars, Matcher
from dsv2.text.messages import checked_tools, parameters_by_name
from dsv2.text.parser import OutputParser
from dsv2.text.stream import TextStream
from dsv2.text.tiktoken_codec import TiktokenCodec
from dsv2.text.turns import shared_length

type Tools = Sequence[Mapping[str, Any]]
type ToolChoice = str | Mapping[str, Any]

# What the output parser looks for. A token that is spelt here stays in decoded text, even if it is marked special.
_MARKERS = " ".join([THINK_OPEN, THINK_CLOSE, *(form.spelling() for form in FORMS.values())])

_INDEXING = threading.Lock()  # So that a burst of first requests indexes the vocabulary once.


class ChatExample(NamedTuple):
    """`assistant_mask[i]` is true where `token_ids[i]` is a target, so it weighs the logits at position i − 1."""

    token_ids: list[int]
    assistant_mask: list[bool]


class Tokenizer:
    """`tokenizer.json` alone decides how text is split, whatever class its config names. Any thread may call it."""

    def __init__(self, assets: Assets) -> None:
        self._assets, self._settings = assets, assets.settings("tokenizer_config")
        self._codec: Codec
        if assets.tokenizer is not None:
            self._codec = JsonCodec(assets.tokenizer)
        elif assets.tiktoken is not None:
            self._codec = TiktokenCodec(assets.tiktoken, self._settings)
        else:
            raise Error(
                "This model has no tokenizer.json or tiktoken.model. Give one with --tokenizer (tokenizer= in Python), "
                "or use ids."
            )
        self._source = assets.template()
        self._start = self._starting_tokens()
        added = self._codec.added_tokens
        self._markers = {t.spelling: t.id for t in added if len(t.spelling.strip()) > 3 and t.spelling in _MARKERS}
        self._hidden = {t.id for t in added if t.special and t.spelling not in self._markers}

    @classmethod
    def from_assets(
        cls, assets: Assets | None, tokenizer: Location | None = None, chat_template: Location | None = None
    ) -> "Tokenizer":
        """The checkpoint's tokenizer and template, or those in the files given."""
        return cls((assets or Assets()).with_files(tokenizer, chat_template))

    @property
    def bos_token(self) -> str | None:
        return self._named_tokens().get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self._named_tokens().get("eos_token")

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """A raw prompt, with one BOS if the model has one. Here a special token's spelling is that token."""
        ids = self._codec.encode(_valid_unicode(text))
        return self._start + ids if bos and ids[: len(self._start)] != self._start else ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """A conversation, ready for the assistant's turn, or for the rest of its last message.

        A control token's spelling in a message, a tool or a template argument stays text, except in a message that has
        `"parse_special": True`.
        """
        parts = self._template.render(
            messages, tools, chat_template_kwargs, add_generation_prompt, continue_final_message
        )
        ids = self._encode_parts(parts, literal=self._spells_controls(parts))
        return self._missing_start(parts, ids) + ids

    def encode_example(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatExample:
        """A finished conversation for fine-tuning, with a mask of the tokens that the model itself would write.

        Those are each answer's reasoning, text and tool calls, and the token that ends its turn.
        """
        whole, beginnings = self._template.render_example(messages, tools, chat_template_kwargs, self._stops)
        literal = self._spells_controls(whole)
        ids = self._encode_parts(whole, literal)
        # A token that lies across a boundary, as where a header's space joins the first word, goes to the later side.
        bounds = [shared_length(ids, self._encode_parts(parts, literal)) for parts in beginnings]
        mask = [bisect_right(bounds, place) % 2 == 1 for place in range(len(ids))]
        start = self._missing_start(whole, ids)
        return ChatExample(start + ids, [False] * len(start) + mask)

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens other than those that mark reasoning and tool calls."""
        return self._codec.decode([token for token in map(int, ids) if token not in self._hidden])

    def token_bytes(self, token: int) -> bytes:
        """One token's own bytes, which may be part of a character. A special token is spelt out."""
        vocabulary = self._grammars().vocabulary
        return vocabulary.decode_bytes([token]) if 0 <= token < vocabulary.eos_token else b""

    def stream(self) -> TextStream:
        return TextStream(self.decode)

    def parser(
        self, prompt: Sequence[int], tools: Tools | None = None, tool_choice: ToolChoice | None = None
    ) -> OutputParser:
        """A parser for the text of one answer to these token ids. `tools` give the types of a call's arguments."""
        form = None if tool_choice == "none" else self._call_form
        seed = array("i", prompt).tobytes() if form else b""
        return OutputParser(form, parameters_by_name(tools), reasoning=self._reasoning(prompt) == "open", seed=seed)

    def grammar(
        self,
        prompt: Sequence[int],
        response_format: Mapping[str, Any] | None = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        *,
        is_chat: bool = True,
    ) -> str | None:
        """The grammar that an answer to these token ids must follow, checked and compiled. None if there is none.

        The answer to a raw prompt is not parsed, so it may reason only if the prompt has opened a reasoning block.
        """
        schema, callable_tools = answer_schema(response_format), chosen_tools(tool_choice, parameters_by_name(tools))
        forced = tool_choice not in (None, "auto", "none")
        form = self._call_form if callable_tools else None
        if forced and form is None:
            raise Error("tool_choice cannot be held: this model's chat template writes tool calls in no known form.")
        strict = form and any(tool["function"].get("strict") for tool in checked_tools(tools))
        if schema is None and not forced and not strict:
            return None
        grammars = self._grammars()
        writer = GrammarWriter({s: t for s, t in self._markers.items() if grammars.vocabulary.is_special_token(t)})
        answers = [] if forced or schema is None else [writer.json(schema)]
        if form:
            several, optional = not isinstance(tool_choice, Mapping), schema is None and not forced
            answers.append(writer.calls(form, callable_tools, several=several, optional=optional))
        reasoning = self._reasoning(prompt)
        grammar = writer.grammar(answers, reasoning if is_chat or reasoning == "open" else "none")
        return grammars.checked(_valid_unicode(grammar, "The schema"))

    def matcher(self, grammar: str, vocab_size: int, stop_tokens: Collection[int]) -> Matcher:
        """A matcher at the start of what `grammar` returned, for a model with `vocab_size` logits."""
        return self._grammars().matcher(grammar, vocab_size, stop_tokens)

    def prepare_grammars(self) -> None:
        """Indexes the vocabulary now, which the first grammar would otherwise wait for."""
        self._grammars()

    def _spells_controls(self, parts: Sequence[str]) -> bool:
        return any(map(self._template.controls.occur_in, parts[::2]))

    def _encode_parts(self, parts: Sequence[str], literal: bool) -> list[int]:
        """With `literal`, a control token's spelling in the even parts stays text."""
        prompt = _valid_unicode("".join(parts))
        if not literal:
            return self._codec.encode(prompt)
        pieces = ((self._codec if i % 2 else self._literal).encode(part) for i, part in enumerate(parts))
        return [token for piece in pieces for token in piece]

    def _missing_start(self, parts: Sequence[str], ids: list[int]) -> list[int]:
        """BOS, unless the template has written it. Some write whitespace before it."""
        skipped = 0 if parts[0].strip() else len(self._codec.encode(parts[0]))
        return [] if self._start in (ids[at : at + len(self._start)] for at in (0, skipped)) else self._start

    def _grammars(self) -> Grammars:
        with _INDEXING:
            return self._indexed

    @cached_property
    def _indexed(self) -> Grammars:
        return Grammars(self._codec.for_grammars(self._controls))

    def _reasoning(self, prompt: Sequence[int]) -> Reasoning:
        """Whether the prompt ends within a reasoning block, or else whether the model may open one itself."""
        opening, closing = self._markers.get(THINK_OPEN), self._markers.get(THINK_CLOSE)
        # People's text never becomes a control token, so the last one is the template's.
        last = next((token for token in reversed(prompt) if token in self._control_ids), -1)
        ending = self._codec.decode(list(map(int, prompt[-16:]))).rstrip()
        if last == opening or ending.endswith(THINK_OPEN):
            return "open"
        closed = last == closing or ending.endswith(THINK_CLOSE)
        return "possible" if THINK_CLOSE in (self._source or "") and not closed else "none"

    def _starting_tokens(self) -> list[int]:
        wanted, bos = self._settings.get("add_bos_token"), self.bos_token
        if wanted is False:
            return []
        if wanted and bos is not None and (token := self._codec.id_of(bos)) is not None:
            return [token]
        return self._codec.prefix()

    def _named_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which a config gives as a string or as a table."""
        tokens = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        spellings = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
        return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}

    @cached_property
    def _controls(self) -> dict[str, int]:
        # V3 does not mark its turn markers as special, so any added token that the template writes counts too.
        written = " ".join([self._source or "", *self._named_tokens().values(), *self._markers])
        controls = (token for token in self._codec.added_tokens if token.special or token.spelling in written)
        return {token.spelling: token.id for token in controls if len(token.spelling.strip()) > 1}

    @cached_property
    def _control_ids(self) -> set[int]:
        return set(self._controls.values())

    @cached_property
    def _stops(self) -> list[str]:
        ids = generation_defaults(self._assets).stop_tokens
        return [spelling for spelling, token in self._controls.items() if token in ids or spelling == self.eos_token]

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._source:
            raise Error("This model has no chat template. Give one with --chat-template (chat_template= in Python).")
        return ChatTemplate(self._source, self._named_tokens(), self._controls)

    @property
    def _call_form(self) -> CallForm | None:
        return self._template.dialect.call_form if self._source and "tool_calls" in self._source else None

    @cached_property
    def _literal(self) -> Codec:
        return self._codec.blind_to(self._controls)


def _valid_unicode(text: str, name: str = "The text") -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{name} is not valid Unicode: character {error.start} is a lone surrogate.") from None
    return text
