"""`dsv2 generate`: one prompt, or a file of them."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import notice, show
from dsv2.errors import Error
from dsv2.files import read_text


def generate(
    prompt: Annotated[str | None, Argument(help="The prompt. Without it, or with -, standard input.")] = None,
    chat: Annotated[
        bool | None,
        Option(
            "--chat/--raw",
            help="Answer a prompt as a message, or continue it. Default: --chat for a Chat or Instruct model.",
        ),
    ] = None,
    system: options.System = None,
    prompts: Annotated[
        Path | None, Option("--input", "-i", help="A prompt on each line: text, or JSON with prompt or messages.")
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
    as_json: options.Json = False,
    max_batch: Annotated[int | None, Option("--max-batch", min=1, help="The most prompts that run at once.")] = None,
    dtype: options.Dtype = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
) -> None:
    """Answer or continue a prompt, or every prompt in a file."""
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
    text = "" if prompts is not None else _read_prompt(prompt)

    start(kernels, hosts)
    import jax

    from dsv2.cli import batch
    from dsv2.cli.rows import Results, Rows, as_conversation
    from dsv2.cli.session import Session, show_stream, speed

    session = Session(model, dtype=dtype, mesh=mesh, route=route, tokenizer=tokenizer, chat_template=chat_template)
    if chat is None:
        chat = system is not None or chat_template is not None or session.made_for_chat
    sampling = session.sampling(max_tokens, temperature, top_k, top_p, seed, stop)
    if prompts is not None:
        rows = Rows(prompts, chat=chat, system=system)
        if output is not None and jax.process_index():  # Every host runs every row, and the first writes the results.
            output = Path(os.devnull)
        with closing(Results(output, rows, resume=resume, overwrite=overwrite)) as results:
            if refused := batch.run(session, sampling, rows, results, max_batch):
                notice(f"{refused:,} of the rows could not be run; each has an error in place of its result.")
                sys.exit(1)
        return

    answer = session.intake.answer(as_conversation(text, system) if chat else text, sampling)
    engine = session.engine(max_batch)
    if as_json:
        [done] = engine.complete([answer])
        show(json.dumps(vars(done)))
    else:
        done = show_stream(engine, answer)
    if not chat and not done.text.strip() and done.finish_reason == "stop":
        notice("The model found nothing to add to this text. To have it answered as a question, use --chat.")
    notice(speed(done))
    session.report(engine)


def _read_prompt(argument: str | None) -> str:
    if argument is None and sys.stdin.isatty():
        raise Error('Give a prompt, as in: dsv2 generate "Once upon a time", or a file of them with --input.')
    if not (text := read_text("/dev/stdin") if argument in (None, "-") else argument):
        raise Error("The prompt is empty.")
    return text
