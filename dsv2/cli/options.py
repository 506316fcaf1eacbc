"""The options that several commands share."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dsv2.errors import Error
from dsv2.files import read_text

Model = Annotated[
    str | None,
    Option("--model", "-m", help="A hub id, a safetensors folder or an Orbax folder. Without it, a small default."),
]
Dtype = Annotated[str | None, Option("--dtype", help="bfloat16, float16 or float32. The default suits the device.")]
Quantize = Annotated[
    str | None,
    Option("--quantize", help="fp8, int8 or int4 to save memory, or none to expand."),
]
CacheDtype = Annotated[
    str | None, Option("--cache-dtype", help="fp8 to hold more tokens in the cache. Default: the model's dtype.")
]
Adapter = Annotated[str | None, Option("--adapter", help="A LoRA in PEFT's format to apply: its folder or hub id.")]
Mesh = Annotated[str | None, Option("--mesh", help="Shard the model over devices, as in tensor=4,expert=2.")]
Route = Annotated[
    str | None, Option("--route", help="For sparse models' prefill: mqa, masked, dense, or a measured table's file.")
]
Kernels = Annotated[str | None, Option("--kernels", help="Force or forbid kernels, as in mla_prefill=xla,-cuda.")]
Hosts = Annotated[
    str | None,
    Option("--hosts", help="Run on several hosts: COORDINATOR:PORT,COUNT,INDEX, or auto on a TPU pod or under Slurm."),
]
MaxBatch = Annotated[int | None, Option("--max-batch", min=1, help="The most prompts that run at once.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Tokenizer = Annotated[Path | None, Option("--tokenizer", help="A tokenizer.json, for checkpoints that have none.")]
ChatTemplate = Annotated[Path | None, Option("--chat-template", help="A Jinja chat template's file.")]

MaxTokens = Annotated[int, Option("--max-tokens", "-n", help="The most new tokens in an answer.")]
Temperature = Annotated[float | None, Option("--temperature", "-t", help="0 is greedy. Default: the checkpoint's.")]
TopK = Annotated[int | None, Option("--top-k", help="Draw from the k likeliest tokens; 0 for all.")]
TopP = Annotated[float | None, Option("--top-p", help="Draw from the likeliest tokens that hold this much mass.")]
Seed = Annotated[int | None, Option("--seed", help="Makes the random draws repeatable.")]
Stop = Annotated[list[str] | None, Option("--stop", help="End an answer before this text. May be repeated.")]
System = Annotated[str | None, Option("--system", help="A system message to put first.")]
MinTokens = Annotated[int | None, Option("--min-tokens", help="Allow no stop token before this many new ones.")]
MinP = Annotated[float | None, Option("--min-p", help="Leave out tokens less than this share as likely as the best.")]
RepetitionPenalty = Annotated[
    float | None, Option("--repetition-penalty", help="Above 1, discourages the prompt's and the answer's tokens.")
]
PresencePenalty = Annotated[
    float | None, Option("--presence-penalty", help="Taken from the logit of each token that the answer holds.")
]
FrequencyPenalty = Annotated[
    float | None, Option("--frequency-penalty", help="Taken from a token's logit for each time the answer holds it.")
]
TopLogprobs = Annotated[int | None, Option("--top-logprobs", help="Alternatives for each new token, in JSON results.")]
LogitBias = Annotated[str | None, Option("--logit-bias", metavar="JSON", help='Added to logits, as in {"17": -100}.')]
ResponseFormat = Annotated[
    str | None, Option("--response-format", metavar="JSON", help="json_object, a JSON schema, or OpenAI's object.")
]
ChatTemplateKwargs = Annotated[
    str | None, Option("--chat-template-kwargs", metavar="JSON", help='For the template, as in {"thinking": true}.')
]


def settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's flags that are `LLM`'s settings and were given. JSON may be given as the name of a file."""
    from dsv2.llm import Settings

    given = {name: flags[name] for name in Settings.__annotations__ if flags.get(name) is not None}
    if (choice := given.get("tool_choice")) not in (None, "auto", "none", "required"):
        given["tool_choice"] = {"type": "function", "function": {"name": choice}}
    if given.get("response_format") in ("text", "json_object"):
        given["response_format"] = json.dumps({"type": given["response_format"]})
    for name in given.keys() & {"logit_bias", "response_format", "tools", "chat_template_kwargs"}:
        given[name] = _json_or_file(f"--{name.replace('_', '-')}", given[name])
    form = given.get("response_format")
    if isinstance(form, dict) and form.get("type") not in ("text", "json_object", "json_schema"):
        given["response_format"] = {"type": "json_schema", "json_schema": {"schema": form}}
    return given


def _json_or_file(flag: str, value: str) -> Any:
    try:
        return json.loads(value if value.lstrip().startswith(("{", "[")) else read_text(value))
    except (ValueError, RecursionError, Error) as error:
        raise Error(f"{flag} takes JSON, or a file that holds it: {error}") from None
