"""Tiny tokenizers that have the published models' control tokens."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from dsv2.checkpoint.sources import Folder
from dsv2.text import Assets, Tokenizer
from tests.checkpoints import WITH_TOKENIZER
from tests.dsv2.text.conversations import BOS, EOS

ROOT = Path(__file__).parents[3]
PLAIN = Assets.read(Folder(WITH_TOKENIZER).find)
_DEEPSEEK = ["User", "Assistant", "tool▁sep"] + [
    f"tool▁{what}▁{end}" for what in ("call", "calls", "output", "outputs") for end in ("begin", "end")
]
_OTHERS = ["im_system", "im_user", "im_assistant", "im_middle", "im_end", "observation", "role_sep", "message_sep"]
_OTHERS += ["tool_calls_section_begin", "tool_calls_section_end", "tool_call_begin", "tool_call_argument_begin"]
_OTHERS += ["tool_call_end", "function_call"]
CONTROLS = [BOS, EOS, "｜DSML｜", *(f"<｜{name}｜>" for name in _DEEPSEEK), *(f"<|{name}|>" for name in _OTHERS)]
CONTROLS += [f"<{end}{tag}>" for tag in ("think", "tool_call", "arg_key", "arg_value") for end in ("", "/")]
IDS = {spelling: 300 + number for number, spelling in enumerate(CONTROLS)}
VOCAB_SIZE = 352  # Padded, as a model's is.


@cache
def tokenizer_for(template=None, tokens="special"):
    return Tokenizer(assets_for(template, tokens))


def assets_for(template, tokens):
    """With no template, it is DeepSeek-V3.2's. The control tokens are "special", "added" or "absent"."""
    description = PLAIN.settings("tokenizer")
    if tokens != "absent":
        flags = description["added_tokens"][0] | {"special": tokens == "special"}
        description["added_tokens"] += [flags | {"id": number, "content": s} for s, number in IDS.items()]
    settings = {"add_bos_token": False, "bos_token": BOS, "eos_token": EOS}
    files = {"tokenizer": json.dumps(description), "tokenizer_config": json.dumps(settings)}
    return replace(PLAIN, **files, chat_template=template)


def spelt(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def prompt(tokenizer, messages, **options):
    """Takes the arguments of transformers' apply_chat_template."""
    own = {
        key: options.pop(key) for key in ("tools", "add_generation_prompt", "continue_final_message") if key in options
    }
    return spelt(tokenizer, tokenizer.encode_chat(messages, chat_template_kwargs=options, **own))


def _template(call, begin="", end="", between=""):
    """A small template of our own around one form of call. `f` is the call's function."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ '<｜Assistant｜>' if m.role == 'assistant' else '<｜User｜>' }}{{ m.content.split('</think>')[-1] }}"
        "{% if m.tool_calls %}" + begin + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + end + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking }}{% endif %}"
    )  # fmt: skip


_SECTION, _JSON = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"), "{{ f.arguments | tojson }}"
TEMPLATES = {
    "V3": _template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _JSON + "\n```<｜tool▁call▁end｜>",
        *_SECTION,
        "{{ '\n' }}",
    ),
    "V3.1": _template("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", *_SECTION),
    "V3.2": (ROOT / "dsv2" / "text" / "deepseek_v32.jinja").read_text(encoding="utf-8"),
    "Kimi": _template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "GLM": _template(
        "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}</arg_key>"
        "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
    ),
    "Hermes": _template("<tool_call>\n{{ f | tojson }}{{ '\n' }}</tool_call>", between="{{ '\n' }}"),
}

DIGESTS = json.loads((ROOT / "tests" / "data" / "chat_prompts.json").read_bytes())
PUBLISHED = [name for name in DIGESTS if name != "DeepSeek-V3.2"]


def published_template(published, name):
    return tokenizer_for((published / "templates" / f"{name}.jinja").read_text(encoding="utf-8"))
