"""`dsv2 generate`: one prompt, or a file of them."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import notice, show
from dsv2.errors import Error
from dsv2.files import read_text

_IMPLY_CHAT = ("system", "chat_template", "chat_template_kwargs", "tools")
_WAYS = {
    True: "{} is sent as a chat message. --raw would continue it as it stands.",
    False: "{} is continued as raw text. --chat would send it as a message.",
}


def generate(
    prompt: Annotated[str | None, Argument(help="The prompt. Without it, or with -, standard input.")] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--raw",
            help="Answer a prompt as a message, or continue it. Default: --chat for a chat model.",
        ),
    ] = None,
    system: options.System = None,
    prompts: Annotated[
        Path | None, Option("--input", "-i", help="A file of prompts: lines of text, JSON Lines, JSON, CSV or TSV.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Where --input's results go, as JSON Lines.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the results that --output already holds.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the results that --output holds.")] = False,
    model: options.Model = None,
    max_tokens: options.MaxTokens = 256,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    min_tokens: options.MinTokens = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    logit_bias: options.LogitBias = None,
    response_format: options.ResponseFormat = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    top_logprobs: options.TopLogprobs = None,
    prompt_logprobs: Annotated[
        bool | None, Option("--prompt-logprobs", help="Score the prompt's tokens too, in JSON results.")
    ] = None,
    n: Annotated[int | None, Option("--n", help="Answers for each prompt.")] = None,
    tools: Annotated[
        str | None, Option("--tools", metavar="JSON", help="Functions to offer, as OpenAI lists them.")
    ] = None,
    tool_choice: Annotated[str | None, Option("--tool-choice", help="auto, none, required, or a tool's name.")] = None,
    continue_final_message: Annotated[
        bool | None, Option("--continue-final-message", help="Go on with the last message of each row of --input.")
    ] = None,
    as_json: options.Json = False,
    max_batch: options.MaxBatch = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    adapter: options.Adapter = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
) -> None:
    """Answer or continue a prompt, or every prompt in a file."""
    flags = dict(locals())
    if prompts is not None and prompt is not None:
        raise Error("Give a prompt or --input, not both.")
    if output is not None and prompts is None:
        raise Error("--output needs --input. For one prompt, redirect standard output.")
    if (resume or overwrite) and output is None:
        raise Error("--resume and --overwrite need --output.")
    if resume and overwrite:
        raise Error("Give --resume or --overwrite, not both.")
    if chat is False and system is not None:
        raise Error("--system has no place in a --raw prompt.")
    if (top_logprobs or prompt_logprobs) and not (as_json or prompts):
        raise Error("--top-logprobs and --prompt-logprobs need --json or --input: plain text cannot show them.")
    text = "" if prompts is not None else _read_prompt(prompt)

    start(kernels, hosts)
    from dsv2.cli.batch.rows import Rows, with_system
    from dsv2.cli.batch.run import run
    from dsv2.cli.session import Session, show_json, show_stream, speed

    session, settings = Session(flags), options.settings(flags)
    if chat is None:
        chat = session.made_for_chat or any(flags[name] is not None for name in _IMPLY_CHAT)
    if prompts is not None:
        session.llm.check(**settings)
        rows = Rows(prompts, settings, chat=chat, system=system, stop_tokens=session.llm.stop_tokens)
        if rows.has_text_prompts():
            notice(_WAYS[chat].format("Each text prompt"))
        if refused := run(session, rows, flags):
            notice(f"{refused:,} of the rows could not be run; each has an error in place of its result.")
            sys.exit(1)
        return

    job = session.llm.prepare(with_system([{"role": "user", "content": text}], system) if chat else text, **settings)
    notice(_WAYS[chat].format("The prompt"))
    llm = session.load()
    if as_json or job.n > 1:
        for done in llm.generate(job):
            show_json(done) if as_json else show(done.text)
    else:
        done = show_stream(llm, job)
    if not chat and not done.text.strip() and done.finish_reason == "stop":
        notice("The model found nothing to add to this text. To have it answered as a question, use --chat.")
    notice(speed(done))
    session.report()


def _read_prompt(argument: str | None) -> str:
    if argument is None and sys.stdin.isatty():
        raise Error('Give a prompt, as in: dsv2 generate "Once upon a time", or a file of them with --input.')
    if not (text := read_text("/dev/stdin") if argument in (None, "-") else argument):
        raise Error("The prompt is empty.")
    return text
