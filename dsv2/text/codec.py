"""The tokenizers library, which has one interface before its 1.0 and another since."""

from collections.abc import Sequence
from typing import Any

import tokenizers

from dsv2.errors import Error


class Codec:
    """With `literal`, the spellings of special tokens are encoded as ordinary text."""

    def __init__(self, description: str, *, literal: bool = False) -> None:
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(description)
            # Training scripts leave truncation switched on in the file, where it would silently cut a long prompt.
            if hasattr(tokenizer, "compile"):
                tokenizer.truncation = tokenizer.padding = None
                self._tokenizer, self._options = tokenizer.compile(), {"encode_special_tokens": literal}
                self.added_tokens = self._tokenizer.added_tokens
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
                tokenizer.encode_special_tokens = literal
                self._tokenizer, self._options = tokenizer, {}
                self.added_tokens = tokenizer.get_added_tokens_decoder()
        except Exception as error:  # The library has no exception class of its own.
            raise Error(f"tokenizer.json is not a tokenizer that the tokenizers library can read: {error}") from None

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"The text is not valid Unicode: character {error.start} is a lone surrogate.") from None
        return self._tokenizer.encode(text, add_special_tokens=False, **self._options).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)

    def id_of(self, spelling: str) -> int | None:
        return self._tokenizer.token_to_id(spelling)

    def prefix(self) -> list[int]:
        """The tokens that the file's post-processor puts before every text."""
        bare, dressed = self.encode("a"), self._tokenizer.encode("a").ids
        return dressed[: dressed.index(bare[0])] if bare else []
