"""Finds the assistant's turns in a rendered conversation, though the published templates do not mark them.

A turn starts where the prompt for it ends, and ends where the conversation up to it ends. Neither of those texts need
be a beginning of the whole conversation's: templates drop earlier turns' reasoning, open a block for the next one's,
and indent unevenly. Without reasoning and whitespace they are, so that is how they are compared.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from dsv2.errors import Error
from dsv2.text.calls import THINK_CLOSE, THINK_OPEN
from dsv2.text.controls import Controls
from dsv2.text.messages import Message, has_parts

_TAG = f"(?:{THINK_OPEN}|{THINK_CLOSE})"
_GAP = re.compile(rf"(?:\s|{THINK_OPEN}(?:(?!{_TAG}).)*{THINK_CLOSE}|{_TAG})+", re.DOTALL)
_REASONING = re.compile(rf"(?:^|{THINK_OPEN})\s*(?!{_TAG})\S.*{THINK_CLOSE}", re.DOTALL)


class _Rendered:
    """A template's output. `bare` is that text without its gaps: whitespace, blocks of reasoning, and lone tags."""

    def __init__(self, text: str) -> None:
        self.text, self.bare = text, _GAP.sub("", text)

    def gap_after(self, length: int) -> tuple[int, str]:
        """Where the first `length` characters of `bare` end in `text`, and the gap that follows them."""
        place = length
        for gap in _GAP.finditer(self.text):
            if gap.start() >= place:
                return place, gap[0] if gap.start() == place else ""
            place += len(gap[0])
        return place, ""


@dataclass(frozen=True)
class Turns:
    """`render` runs the template, with or without the prompt for an answer. `stops` spell the stop tokens."""

    render: Callable[[list[Message], bool], str]
    controls: Controls
    stops: Collection[str]
    notice: Callable[[str], None]

    def find(self, messages: list[Message]) -> tuple[str, list[int]]:
        """The conversation's text, and the places in it where each answer that counts starts and ends."""
        answers, whole, bounds = _answers(messages), self._whole(messages), []
        for number in answers:
            if (weight := messages[number].get("weight", 1)) not in (0, 1):
                raise Error(f"messages[{number}] has a weight of {weight!r:.40}, which must be 0 or 1.")
            if not weight:
                continue
            start, end = self._start(whole, messages, number), self._end(whole, messages, number)
            if not (answer := whole.text[start:end]):
                raise Error(f"The chat template writes nothing for messages[{number}], so it cannot be trained on.")
            if _has_reasoning(messages[number]) and not _REASONING.search(answer):
                self.notice(
                    "This model's chat template leaves out an answer's reasoning, which is then not trained on. Most "
                    "keep at most that since the last question."
                )
            if not answer.endswith(tuple(self.stops)):
                self.notice("This model's chat template ends an answer with no stop token, so it teaches no stopping.")
            bounds += [start, end]
        return whole.text, bounds

    def _whole(self, messages: list[Message]) -> _Rendered:
        """GLM stops by writing the token that opens the next turn, so a last answer needs one added."""
        whole = _Rendered(self.render(messages, False))
        if messages[-1]["role"] != "assistant" or whole.bare.endswith(tuple(stop.strip() for stop in self.stops)):
            return whole
        following = {"role": "tool" if "tool_calls" in messages[-1] else "user", "content": "?"}
        rest = _Rendered(self.render([*messages, following], False)).bare.removeprefix(whole.bare)
        return _Rendered(whole.text + next((stop for stop in self.stops if rest.startswith(stop.strip())), ""))

    def _start(self, whole: _Rendered, messages: list[Message], number: int) -> int:
        prompt = _Rendered(self.render(messages[:number], True))
        length = len(prompt.bare)
        if not whole.bare.startswith(prompt.bare):
            # R1's template has a token that closes a tool's results in a prompt, but not before another call.
            parts = self.controls.parts(prompt.bare)
            length = len("".join(parts[: shared_length(parts, self.controls.parts(whole.bare))]))
            if any(self.controls.parts(prompt.bare[length:])[::2]):
                raise _rewritten(number)
        (start, gap), (_, given) = whole.gap_after(length), prompt.gap_after(length)
        if _has_reasoning(messages[number]) and not _REASONING.search(gap):
            return start + len(gap)  # An empty block that stands for dropped reasoning is not the model's.
        # The model writes what the prompt leaves of the gap. If they disagree, it is all the template's.
        return start + len(next((text for text in (given, given.rstrip()) if gap.startswith(text)), gap))

    def _end(self, whole: _Rendered, messages: list[Message], number: int) -> int:
        so_far = _Rendered(self.render(messages[: number + 1], False))
        if not whole.bare.startswith(so_far.bare):
            raise _rewritten(number)
        end, gap = whole.gap_after(len(so_far.bare))
        # The stop token is the turn's last or else, as in GLM, the next one's first. Its spelling may end in a newline.
        own = [(end - len(stop.rstrip()), stop) for stop in self.stops]
        following = [(end + len(gap), stop) for stop in self.stops]
        return next((at + len(stop) for at, stop in own + following if whole.text.startswith(stop, at)), end)


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """That of their common beginning."""
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _answers(messages: list[Message]) -> list[int]:
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        raise Error("An example needs a message from the assistant, or there is nothing to train on.")
    for number in answers:
        if number == 0 or number - 1 in answers:
            raise Error(f"messages[{number}] answers nothing: an assistant's message must follow one of another role.")
        if messages[number].get("prefix"):
            raise Error(f"messages[{number}] is a prefix, and an example's answers must be finished.")
    return answers


def _has_reasoning(message: Message) -> bool:
    content = "".join(part["text"] for part in message["content"]) if has_parts(message) else message["content"] or ""
    return bool(message.get("reasoning_content", "").strip() or _REASONING.search(content))


def _rewritten(number: int) -> Error:
    return Error(
        f"Cannot tell which tokens belong to messages[{number}]: the chat template rewrites the conversation up to it "
        "when more messages follow, as where it moves a later system message to the front."
    )
