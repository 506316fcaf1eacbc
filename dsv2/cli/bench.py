"""`dsv2 bench`: kernels, whole models, serving, and a device's rows of the route table."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import notice, show

if TYPE_CHECKING:
    from dsv2.bench.figures import Figure
    from dsv2.model import Model

app = Typer(help="Measure speed on this device, with random weights.", no_args_is_help=True, rich_markup_mode=None)

Shape = Annotated[str, Option("--model", "-m", help="A preset, a config.json, or a folder that has one.")]
Layers = Annotated[int | None, Option("--layers", min=1, help="Keep only the model's first layers.")]
Length = Annotated[int, Option("--length", min=2, help="Tokens in the sequence.")]


@app.command()
def kernels(
    operations: Annotated[list[str] | None, Argument(help="The operations to time. Default: all.")] = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Time each operation at real models' shapes. They are sized for a GPU."""
    start(kernels)
    from dsv2.bench.figures import kernel_figures

    _report(kernel_figures(operations or ()), as_json)


@app.command()
def model(
    model: Shape = "v2-lite",
    layers: Layers = None,
    batch: Annotated[list[int] | None, Option(min=1, help="Sequences to decode at once. Default: 1 and 64.")] = None,
    context: Annotated[int, Option(min=1, help="Tokens in each sequence before decoding.")] = 1024,
    length: Annotated[list[int] | None, Option(min=1, help="Tokens to prefill. Default: 4096 and 16384.")] = None,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    route: options.Route = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Time decoding and prefill through LLM.generate."""
    start(kernels)
    from dsv2.bench.models import model_figures

    subject = _random_model(model, layers, dtype, route, quantize, cache_dtype)
    _report(model_figures(subject, batch or (1, 64), context, length or (4096, 16384), cache_dtype), as_json)


@app.command()
def gradients(
    model: Shape = "v2-lite",
    layers: Layers = 3,
    length: Length = 4096,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Time a forward pass, and the same with every weight's gradient."""
    start(kernels)
    from dsv2.bench.training import gradient_figures

    _report(gradient_figures(_random_model(model, layers), length), as_json)


@app.command()
def lora(
    model: Shape = "v2-lite",
    layers: Layers = None,
    length: Length = 4096,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Time a training step of adapters on attention, and on the routed experts too."""
    start(kernels)
    from dsv2.bench.training import lora_figures

    _report(lora_figures(_random_model(model, layers), length), as_json)


@app.command()
def serving(
    model: Shape = "v2-lite",
    layers: Layers = None,
    requests: Annotated[int, Option(min=1, help="Requests of mixed length to run at once.")] = 1000,
    length: Annotated[int, Option(min=1, help="Tokens in the long prompt.")] = 131072,
    prefix: Annotated[int, Option(min=1, help="Tokens in the repeated prefix.")] = 4096,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Run many requests, one very long prompt, and a repeated prefix."""
    start(kernels)
    from dsv2.bench.serving import long_prompt, mixed_requests, repeated_prefix
    from dsv2.llm import LLM

    subject = _random_model(model, layers, quantize=quantize, cache_dtype=cache_dtype)
    llm = LLM(subject, cache_tokens=2 * max(length, prefix, 2048), cache_dtype=cache_dtype)
    results = {
        "long prompt": long_prompt(llm, length),
        "mixed requests": mixed_requests(llm, requests, prompt=min(2048, length)),
        "repeated prefix": repeated_prefix(llm, prefix),
    }
    _report_named(results, as_json)


@app.command()
def http(
    model: Shape = "v2-lite",
    layers: Layers = None,
    requests: Annotated[int, Option(min=1, help="Requests of mixed length to send at once.")] = 1000,
    rounds: Annotated[int, Option(min=1, help="Times to run each side.")] = 2,
    prompt: Annotated[int, Option(min=8, help="Tokens in the longest prompt.")] = 2048,
    answer: Annotated[int, Option(min=4, help="Tokens in the longest answer.")] = 256,
    quantize: options.Quantize = None,
    cache_dtype: options.CacheDtype = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Stream many requests from the server over loopback, and compare that with LLM.generate."""
    start(kernels)
    from dsv2.bench.http import http_against_generate

    subject = _random_model(model, layers, quantize=quantize, cache_dtype=cache_dtype)
    figures = http_against_generate(subject, requests, rounds, prompt, answer, cache_dtype)
    _report_named({"mixed requests": figures}, as_json)


@app.command()
def routes(
    output: Annotated[Path, Option("--output", "-o", help="The table's file, to be given to --route.")],
    model: Shape = "v3.2",
    heads: Annotated[list[int] | None, Option(min=1, help="Heads on one device. Default: 128, 64, 32, 16.")] = None,
    query_len: Annotated[list[int] | None, Option(min=1, help="New tokens to try. Default: 256 to 16384.")] = None,
    sequence_len: Annotated[list[int] | None, Option(min=1, help="Lengths to try. Default: 3072 to 32768.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Find where a sparse prefill's masked route beats its gather route."""
    start(kernels)
    from dsv2.bench import routes
    from dsv2.bench.models import find_config
    from dsv2.errors import Error
    from dsv2_platforms import describe

    if output.is_dir() or not output.parent.is_dir():
        raise Error(f"{output} cannot be written: it must be a file in a folder that exists")
    if output.exists() and not overwrite:
        raise Error(f"{output} exists; give --overwrite to replace it")
    table, timings = routes.measure_routes(
        output,
        heads=heads or routes.HEADS,
        query_lens=query_len or routes.QUERY_LENS,
        sequence_lens=sequence_len or routes.SEQUENCE_LENS,
        config=find_config(model),
    )
    chosen = routes.chosen_routes(table, timings, describe())
    notice(f"Wrote {output}.")
    if as_json:
        points = [{**asdict(timing), "route": route, "slowdown": slowdown} for timing, route, slowdown in chosen]
        return show(json.dumps({**_setting(), "points": points}, indent=2))
    show("heads  queries  sequence  masked ms     mqa ms  chosen  over the faster")
    for timing, route, slowdown in chosen:
        times = f"{1e3 * timing.masked:10.3f} {1e3 * timing.mqa:10.3f}"
        show(f"{timing.heads:5} {timing.query_len:8} {timing.sequence_len:9} {times}  {route:6}  {slowdown:.2f}")


@app.command()
def layer(
    model: Shape = "v3.2",
    length: Annotated[list[int] | None, Option(min=1, help="Tokens. Default: 32768, 65536 and 131072.")] = None,
    chunk: Annotated[int, Option(min=1, help="Tokens in a step.")] = 4096,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Prefill long prompts through one attention layer, and give the time and the workspace."""
    start(kernels)
    from dsv2.bench.layer import long_prefill
    from dsv2.bench.models import find_config

    results = [long_prefill(tokens, chunk, find_config(model)) for tokens in length or (32768, 65536, 131072)]
    if as_json:
        return show(json.dumps({**_setting(), "prefills": [asdict(result) for result in results]}, indent=2))
    show("  tokens         ms  workspace MB  routes")
    for result in results:
        routes = ", ".join(dict.fromkeys(result.routes))
        show(f"{result.tokens:8} {1e3 * result.seconds:10.1f} {result.workspace_bytes / 1e6:13.0f}  {routes}")


def _random_model(
    source: str,
    layers: int | None,
    dtype: str | None = None,
    route: str | None = None,
    quantize: str | None = None,
    cache_dtype: str | None = None,
) -> "Model":
    from dsv2.bench.models import find_config, random_model
    from dsv2_kernels.cache_format import check_cache_dtype

    check_cache_dtype(cache_dtype)  # Before the weights are drawn.
    config = find_config(source)
    return random_model(source, config.with_layers(layers) if layers else config, dtype or "bfloat16", route, quantize)


def _setting() -> dict[str, Any]:
    from dsv2_platforms import describe, kernels_used

    used = [f"{operation}={'/'.join(names)}" for operation, names in kernels_used().items()]
    return {"device": describe().name, "kernels": used}


def _report_named(results: dict[str, dict[str, float]], as_json: bool) -> None:
    if as_json:
        return show(json.dumps({**_setting(), **results}, indent=2))
    for name, figures in results.items():
        show(f"{name}: " + ", ".join(f"{key.replace('_', ' ')} {value:,.6g}" for key, value in figures.items()))


def _report(figures: Iterable["Figure"], as_json: bool) -> None:
    from dsv2.bench.measure import Ceilings

    ceilings, rows = Ceilings.measure(), []
    write = notice if as_json else show
    rates = f"copy {ceilings.bandwidth / 1e9:,.0f} GB/s, matmul {ceilings.matmul / 1e12:.3g} TFLOP/s"
    write(f"{_setting()['device']}: {rates}")
    for figure in figures:
        rows.append(row := figure.row(ceilings))
        speed = f"  {row['tokens_per_second']:,.0f} tokens/s" if figure.tokens else ""
        share = f"{row['share_of_floor']:4.0%} of the {row['bound']} floor"
        write(f"{figure.name:44} {1e3 * figure.seconds:10.3f} ms  {share}{speed}")
    if as_json:
        show(json.dumps({**_setting(), "ceilings": asdict(ceilings), "figures": rows}, indent=2))
    else:
        notice(f"kernels: {', '.join(_setting()['kernels'])}")
