"""An answer as it grows: its tokens, its text, and whether it has ended."""

from typing import Literal

from dsv2.engine.completion import Completion
from dsv2.engine.sampling import Sampling
from dsv2.engine.scheduler import Request
from dsv2.text import Tokenizer


class StopStrings:
    """Passes text on, up to the first stop string. What may be the start of one is held back until that is known."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def push(self, piece: str, last: bool = False) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]  # The one that ends first, however the text was cut into tokens.
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]


class Answer(Request):
    def __init__(
        self, prompt: list[int], max_length: int, sampling: Sampling, seed: int, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(prompt, max_length)
        self.sampling, self.seed, self.prompt_tokens = sampling, seed, len(prompt)
        self.pieces: list[str] = []  # One for each new token, often empty.
        self.finish_reason: Literal["stop", "length"] | None = None
        self.started: float | None = None
        self._first_time = self._last_time = 0.0
        self._logprobs: list[float] = []
        self._characters = None if tokenizer is None else tokenizer.stream()
        self._stops = StopStrings(sampling.stop)

    def record(self, logprob: float, time: float) -> None:
        """Takes in the token that has just been delivered."""
        if not self._logprobs:
            self._first_time = time
        self._last_time = time
        self._logprobs.append(logprob)
        token, piece = self.tokens[-1], ""
        stop, full = token in self.sampling.stop_tokens, len(self.tokens) == self.max_length
        if self._characters is not None:
            piece = "" if stop else self._characters.push(token)
            if stop or full:
                piece += self._characters.flush()
        self.pieces.append(self._stops.push(piece, last=stop or full))
        self.finish_reason = "stop" if stop or self._stops.stopped else "length" if full else None

    def completion(self) -> Completion:
        assert self.finish_reason is not None and self.started is not None
        return Completion(
            text="".join(self.pieces),
            token_ids=self.tokens[self.prompt_tokens :],
            finish_reason=self.finish_reason,
            logprobs=self._logprobs,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.reused or 0,
            prefill_seconds=self._first_time - self.started,
            decode_seconds=self._last_time - self._first_time,
        )
