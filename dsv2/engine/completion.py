"""A finished answer."""

from dataclasses import dataclass, field
from html import escape
from typing import Literal


@dataclass(frozen=True)
class Completion:
    """The new tokens of one answer. Its times leave out compilation and the wait for a place in the batch."""

    text: str  # Without the stop token or stop string. Empty if there is no tokenizer.
    token_ids: list[int]  # Up to and including the token that ended it.
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] = field(repr=False, compare=False)  # Of each token, before temperature, top-k and top-p.
    prompt_tokens: int = field(repr=False)
    cached_tokens: int = field(repr=False, compare=False)  # Those of the prompt that did not have to be computed.
    prefill_seconds: float = field(repr=False, compare=False)  # Until the first token.
    decode_seconds: float = field(repr=False, compare=False)  # From the first token to the last.

    def _repr_html_(self) -> str:
        facts = f"{self.prompt_tokens:,} prompt tokens, {len(self.token_ids):,} new, ended by {self.finish_reason}"
        if len(self.token_ids) > 1 and self.decode_seconds > 0:
            facts += f", {(len(self.token_ids) - 1) / self.decode_seconds:,.1f} tokens/s"
        # The class keeps Jupyter from typesetting whatever stands between two dollar signs.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><pre style="white-space: pre-wrap">'
            f"{escape(self.text or str(self.token_ids))}</pre><small>{facts}</small></div>"
        )
