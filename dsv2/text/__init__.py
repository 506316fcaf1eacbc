"""From text to token ids and back: tokenizers, chat templates, output parsers, grammars and generation settings."""

from dsv2.text.assets import Assets, made_for_chat
from dsv2.text.calls import ToolCall
from dsv2.text.defaults import GenerationDefaults, generation_defaults
from dsv2.text.matcher import Matcher
from dsv2.text.parser import OutputParser, Parsed
from dsv2.text.stream import TextStream
from dsv2.text.tokenizer import ChatExample, Tokenizer

__all__ = [
    "Assets",
    "ChatExample",
    "GenerationDefaults",
    "Matcher",
    "OutputParser",
    "Parsed",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "generation_defaults",
    "made_for_chat",
]
