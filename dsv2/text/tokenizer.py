"""The tokenizer. `tokenizer.json` alone decides how text is split, whatever class its config names."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from dsv2.errors import Error
from dsv2.files import Location
from dsv2.text.assets import Assets, template_in
from dsv2.text.chat import ChatTemplate
from dsv2.text.codec import Codec
from dsv2.text.stream import TextStream


class Tokenizer:
    def __init__(self, assets: Assets) -> None:
        if assets.tokenizer is None:
            raise Error(
                "This model has no tokenizer.json. Give one with --tokenizer (tokenizer= in Python), or use ids."
            )
        self._assets = assets
        self._settings = assets.settings("tokenizer_config")
        self._codec = Codec(assets.tokenizer)
        self._start = self._starting_tokens()

    @classmethod
    def from_assets(
        cls, assets: Assets | None, tokenizer: Location | None = None, chat_template: Location | None = None
    ) -> "Tokenizer":
        """The checkpoint's tokenizer and template, or those in the files given."""
        return cls((assets or Assets()).with_files(tokenizer, chat_template))

    def encode(self, text: str) -> list[int]:
        """A raw prompt, with one BOS if the model has one. Here a special token's spelling is that token."""
        return self._with_start(self._codec.encode(text))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation, ready for the assistant's turn. A special token's spelling in a message stays text."""
        parts = self._template.render(messages)
        if not any(map(self._template.spells_a_control, parts[::2])):
            return self.encode("".join(parts))
        pieces = ((self._codec if i % 2 else self._literal).encode(part) for i, part in enumerate(parts))
        return self._with_start([token for piece in pieces for token in piece])

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens and without ids that only pad the model's vocabulary."""
        return self._codec.decode(ids)

    def stream(self) -> TextStream:
        return TextStream(self.decode)

    def _with_start(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _starting_tokens(self) -> list[int]:
        wanted, bos = self._settings.get("add_bos_token"), self._named_tokens().get("bos_token")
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
    def _template_source(self) -> str:
        if not (source := self._assets.chat_template or template_in(self._settings)):
            raise Error("This model has no chat template. Give one with --chat-template (chat_template= in Python).")
        return source

    @cached_property
    def _controls(self) -> set[str]:
        # V3 does not mark its turn markers as special, so any added token that the template writes counts too.
        written = self._template_source + " ".join(self._named_tokens().values())
        added = self._codec.added_tokens.values()
        controls = {token.content for token in added if token.special or token.content in written}
        return {spelling for spelling in controls if len(spelling.strip()) > 1}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._template_source, self._named_tokens(), self._controls)

    @cached_property
    def _literal(self) -> Codec:
        """The same tokenizer, blind to the control tokens."""
        description = self._assets.settings("tokenizer")
        for token in description["added_tokens"]:
            token["special"] = token["content"] in self._controls
        return Codec(json.dumps(description), literal=True)
