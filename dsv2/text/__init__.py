"""From text to token ids and back: the tokenizer, the chat template and the checkpoint's generation settings."""

from dsv2.text.assets import Assets
from dsv2.text.defaults import GenerationDefaults, generation_defaults
from dsv2.text.stream import TextStream
from dsv2.text.tokenizer import Tokenizer

__all__ = ["Assets", "GenerationDefaults", "TextStream", "Tokenizer", "generation_defaults"]
