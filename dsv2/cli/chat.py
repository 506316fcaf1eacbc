"""`dsv2 chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import OutputError, notice
from dsv2.errors import Error

_HELP = 'Enter sends. Put """ on a line before and after several lines. /reset starts over; /exit or Ctrl-D leaves.'


def chat(
    model: options.Model = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = 1024,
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
    as_json: options.Json = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    adapter: options.Adapter = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    mesh: options.Mesh = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
) -> None:
    """Talk with a model. Earlier turns stay in the cache; Ctrl-C ends an answer."""
    flags = dict(locals())
    if top_logprobs and not as_json:
        raise Error("--top-logprobs needs --json: plain text cannot show them.")
    start(kernels)
    from dsv2.cli.session import Session, show_json, show_stream, speed

    session, settings = Session(flags), options.settings(flags)
    opening = [] if system is None else [{"role": "system", "content": system}]
    session.llm.prepare([*opening, {"role": "user", "content": "Hi"}], **settings)  # Is there a template that works?
    llm, history = session.load(), opening
    if sys.stdin.isatty():
        notice(_HELP)

    while (text := _read_message()) not in (None, "/exit", "/quit"):
        if text == "/reset":
            history = opening
        if not text or text == "/reset":
            continue
        messages = [*history, {"role": "user", "content": text}]
        try:
            job = llm.prepare(messages, **settings)
            done = llm.generate(job)[0] if as_json else show_stream(llm, job)
        except OutputError:
            raise
        except Error as error:
            notice(f"error: {error} That message was dropped; /reset starts over.")
        except KeyboardInterrupt:
            notice("Interrupted. That turn was dropped.")
        else:
            history = [*messages, {"role": "assistant", "content": done.content}]
            if as_json:
                show_json(done)
            notice(speed(done))
    if llm.compile_seconds:
        session.report()


def _read_message() -> str | None:
    """None at the end of the input."""
    try:
        if (line := _read_line("> ")).strip() != '"""':
            return line.strip()
        lines = []
        while (line := _read_line("  ")).strip() != '"""':
            lines.append(line)
        return "\n".join(lines)
    except EOFError:
        return None
    except KeyboardInterrupt:
        notice("\n/exit or Ctrl-D leaves.")
        return ""


def _read_line(prompt: str) -> str:
    if sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history, and lifts the line's limit.
        return input(prompt)
    if sys.stdin.isatty():
        notice(prompt, end="")
    return input().removeprefix("\ufeff").removesuffix("\r")
