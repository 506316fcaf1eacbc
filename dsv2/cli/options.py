"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[
    str | None,
    Option("--model", "-m", help="A hub id, a safetensors folder or an Orbax folder. Without it, a small default."),
]
Dtype = Annotated[str | None, Option("--dtype", help="bfloat16, float16 or float32. The default suits the device.")]
Mesh = Annotated[str | None, Option("--mesh", help="Shard the model over devices, as in tensor=4,expert=2.")]
Route = Annotated[
    str | None, Option("--route", help="For sparse models' prefill: mqa, masked, dense, or a measured table's file.")
]
Kernels = Annotated[str | None, Option("--kernels", help="Force or forbid kernels, as in mla_prefill=xla,-cuda.")]
Hosts = Annotated[
    str | None,
    Option("--hosts", help="Run on several hosts: COORDINATOR:PORT,COUNT,INDEX, or auto on a TPU pod or under Slurm."),
]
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
