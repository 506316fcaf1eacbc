"""Renders a conversation with the checkpoint's template, in jinja2's sandbox, keeping what people wrote as text."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dsv2.errors import Error

ROLES = ("system", "developer", "user", "assistant", "tool")

# Templates look for these in earlier answers, to drop the model's reasoning from the history.
_REASONING_TAGS = ("<think>", "</think>")


class ChatTemplate:
    """`controls` are the spellings of the tokens that only the template may write."""

    def __init__(self, source: str, variables: Mapping[str, str], controls: Collection[str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        # `generation` blocks only mark answers for training.
        plain_jinja = re.sub(r"(?<={%)([-+]?\s*)(end)?generation\b", r"\1\2with", source)
        try:
            self._template = environment.from_string(plain_jinja, {**variables, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise Error(f"The chat template, line {error.lineno}: {error.message}") from None
        self._source = source
        self._controls = _any_of(controls)
        self._controls_in_answers = _any_of([control for control in controls if control not in _REASONING_TAGS])

    def render(self, messages: Sequence[Mapping[str, Any]]) -> list[str]:
        """The prompt as text and control tokens in turn: even items are text, odd items are tokens' spellings."""
        checked = _checked(messages)
        # A character that occurs nowhere else breaks up each spelling in a message while the template runs.
        used = set(self._source + json.dumps(checked, ensure_ascii=False, default=str))
        wedge = next(chr(code) for code in range(0x10FFFF, 0, -1) if chr(code) not in used)

        def defused(message: dict[str, Any]) -> Any:
            controls = self._controls_in_answers if message["role"] == "assistant" else self._controls
            return _map_strings(lambda text: re.sub(f"(?s)(?={controls}).", rf"\g<0>{wedge}", text), message)

        try:
            prompt = self._template.render(messages=list(map(defused, checked)), add_generation_prompt=True)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            raise Error(f"The chat template failed on these messages: {error}") from None
        return [part.replace(wedge, "") for part in re.split(f"({self._controls})", prompt)]

    def spells_a_control(self, text: str) -> bool:
        return re.search(self._controls, text) is not None


def _checked(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise Error('messages must be a non-empty list like [{"role": "user", "content": "Hi"}].')
    checked = []
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise Error(f"messages[{number}] must be an object with a role and content, not {type(message).__name__}.")
        role, content = message.get("role"), message.get("content")
        if role not in ROLES:
            raise Error(f"messages[{number}] has the role {role!r}. The roles are {', '.join(ROLES)}.")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise Error(f"The content of messages[{number}] must be text, not {type(content).__name__}.")
        checked.append({**message, "content": content})
    return checked


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(function, key): _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _any_of(spellings: Collection[str]) -> str:
    """A pattern that matches the longest of them, as the tokenizer does."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
