"""Renders a conversation with the checkpoint's template, keeping what people wrote as text."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

from dsv2.errors import Error
from dsv2.text import sandbox
from dsv2.text.calls import THINK_CLOSE, THINK_OPEN
from dsv2.text.controls import Controls, unused_characters
from dsv2.text.dialect import Dialect
from dsv2.text.messages import Message, as_json, checked_messages, checked_tools, has_parts
from dsv2.text.turns import Turns

_log = logging.getLogger(__name__)

_RESERVED = ("messages", "tools", "add_generation_prompt")
_THINKING_SWITCHES = ("thinking", "enable_thinking")


class ChatTemplate:
    """`variables` are `bos_token` and its like. `controls` spell the tokens that only the template may write."""

    def __init__(self, source: str, variables: Mapping[str, str], controls: Collection[str]) -> None:
        self._source, self._variables = source, {"documents": None, **variables}
        self.controls = Controls(controls)
        # Templates look for these tags in earlier answers, to drop the model's reasoning from the history.
        self._controls_in_answers = Controls(set(controls) - {THINK_OPEN, THINK_CLOSE})
        self._notice = lru_cache(maxsize=64)(lambda text: _log.warning("%s", text))  # Says each thing once.
        self.dialect = Dialect(source, self._render, self._notice)

    def render(
        self,
        messages: Any,
        tools: Any = None,
        arguments: Any = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[str]:
        """The prompt as text and control tokens in turn: even items are text, odd items are tokens' spellings."""
        messages, variables, marker, cut = self._prepared(messages, tools, arguments)
        if continue_final_message or messages[-1].get("prefix"):
            prompt = self._continued(messages, variables, cut)
        else:
            prompt = self._render(messages, variables, add_generation_prompt)
        return self.controls.split(prompt, marker)

    def render_example(
        self, messages: Any, tools: Any, arguments: Any, stops: Collection[str]
    ) -> tuple[list[str], list[list[str]]]:
        """A finished conversation, and its beginnings up to each answer's start and end, in the form of `render`."""
        messages, variables, marker, _ = self._prepared(messages, tools, arguments)
        turns = Turns(lambda some, prompt: self._render(some, variables, prompt), self.controls, stops, self._notice)
        text, bounds = turns.find(messages)
        return self.controls.split(text, marker), [self.controls.split(text[:bound], marker) for bound in bounds]

    def _prepared(self, messages: Any, tools: Any, arguments: Any) -> tuple[list[Message], dict[str, Any], str, str]:
        """The messages and variables, escaped; the marker that escapes them; and another character that they lack."""
        messages = [self.dialect.message(m, number) for number, m in enumerate(checked_messages(messages))]
        variables = self._checked_arguments(arguments) | {"tools": self.dialect.tools(checked_tools(tools))}
        marker, spare = unused_characters(2, [self._source, messages, variables])
        escaped = [self._escaped(message, marker) for message in messages]
        return escaped, self.controls.escape(variables, marker), marker, spare

    def _render(self, messages: list[Message], variables: Mapping[str, Any], generate: bool = False) -> str:
        fixed = {"messages": messages, "add_generation_prompt": generate}
        return sandbox.render(self._source, {"tools": None, **self._variables, **variables, **fixed})

    def _continued(self, messages: list[Message], variables: Mapping[str, Any], cut: str) -> str:
        """The prompt up to the end of the last message's text, where the character `cut` is put to find it."""
        last = messages[-1]
        holder, key = (last["content"][-1], "text") if has_parts(last) else (last, "content")
        if "tool_calls" in last or not isinstance(text := holder[key], str):
            raise Error("The last message cannot be continued: it must end in text, with no tool calls.")
        holder[key] = f"{text}{cut} "
        prompt, found, rest = self._render(messages, variables).rpartition(cut)
        if not found or text.strip() not in prompt:
            raise Error("The last message cannot be continued: the chat template changes it or leaves it out.")
        return prompt if rest.startswith(" ") else prompt.rstrip()  # As the template strips a finished message.

    def _escaped(self, message: Message, marker: str) -> Message:
        if message.get("parse_special"):
            return message
        if message["role"] != "assistant":
            return self.controls.escape(message, marker)
        content = self._controls_in_answers.escape(message["content"], marker)
        return self.controls.escape(message | {"content": None}, marker) | {"content": content}

    def _checked_arguments(self, arguments: Any) -> dict[str, Any]:
        if not isinstance(arguments, Mapping | None):
            raise Error(f"chat_template_kwargs must be an object, not {type(arguments).__name__}.")
        checked = as_json(arguments or {}, "chat_template_kwargs")
        if reserved := [name for name in _RESERVED if name in checked]:
            raise Error(f"{reserved[0]} is not for chat_template_kwargs. Give it by itself.")
        switch = next((name for name in _THINKING_SWITCHES if name in self._words), None)
        unread = checked.keys() - self._words - set(_THINKING_SWITCHES if switch in checked else ())
        if unread:
            hint = f" Its switch for reasoning is {switch}." if switch and unread & set(_THINKING_SWITCHES) else ""
            self._notice(f"This model's chat template does not read {str(sorted(unread))[1:-1]:.200}.{hint}")
        return checked

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self._source))
