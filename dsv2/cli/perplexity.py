"""`dsv2 perplexity`: a check of a checkpoint or a kernel on the user's own text."""

import json
import math
from itertools import batched
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import progress, show
from dsv2.errors import Error
from dsv2.files import read_text

MAX_BYTES = 32 * 2**20
_BATCH_TOKENS = 16384


def perplexity(
    file: Annotated[Path, Argument(help="A text file.")],
    model: options.Model = None,
    window: Annotated[
        int | None, Option("--window", min=1, help="Tokens scored together. Default: 2048, or the model's context.")
    ] = None,
    as_json: options.Json = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    adapter: options.Adapter = None,
    tokenizer: options.Tokenizer = None,
    mesh: options.Mesh = None,
    hosts: options.Hosts = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    flags = dict(locals())
    if not (text := read_text(file, limit=MAX_BYTES)).strip():
        raise Error(f"{file} holds no text.")
    start(kernels, hosts)
    from dsv2.cli.session import Session

    session = Session(flags)
    context = session.llm.max_context
    if (window := window or min(2048, context)) > context:
        raise Error(f"--window is {window:,}, more than the model's context of {context:,} tokens.")
    tokens = session.llm.encode(text)
    if not (scored := len(tokens) - 1):
        raise Error(f"{file} is a single token, so there is nothing to predict.")

    llm, total = session.load(), 0.0
    windows = (tokens[first : first + window + 1] for first in range(0, scored, window))
    with progress("tokens", scored) as advance:
        for batch in batched(windows, max(1, _BATCH_TOKENS // window)):
            scores = llm.score([each[:1] for each in batch], [each[1:] for each in batch])
            total -= sum(score.logprob for score in scores)
            advance(sum(len(each) - 1 for each in batch))
    if not total / scored < 700:
        raise Error(f"The loss is {total / scored}: a weight is broken, or {llm.model.dtype} overflowed.")
    figures = {"perplexity": math.exp(total / scored), "loss": total / scored, "tokens": scored, "window": window}
    summary = "perplexity {perplexity:.4f} (loss {loss:.4f} nats over {tokens:,} tokens, in windows of {window:,})"
    show(json.dumps(figures) if as_json else summary.format(**figures))
    session.report()
