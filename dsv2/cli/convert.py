"""`dsv2 convert`: any checkpoint that dsv2 loads, written for Orbax, transformers or PEFT."""

import json
import logging
import sys
import warnings
from typing import Annotated

from typer import Argument, Option

from dsv2.cli import options
from dsv2.cli.startup import start
from dsv2.cli.terminal import notice, show
from dsv2.errors import Error


def convert(
    places: Annotated[list[str], Argument(metavar="[MODEL] FOLDER", help="What to read, and the folder to write.")],
    model: options.Model = None,
    format: Annotated[
        str, Option("--format", help="orbax; safetensors, with adapters merged; or peft, for the adapters alone.")
    ] = "orbax",
    dtype: Annotated[str | None, Option(help="bfloat16, float16 or float32. Default: the checkpoint's.")] = None,
    quantize: options.Quantize = None,
    adapter: options.Adapter = None,
    mesh: options.Mesh = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model saved in that folder earlier.")] = False,
    hosts: options.Hosts = None,
    as_json: options.Json = False,
) -> None:
    """Save a model with its config and tokenizer, as an Orbax folder or for other tools."""
    if format == "safetensors" and quantize not in (None, "none"):
        raise Error("--format safetensors holds plain weights, so --quantize would only lose precision. Use orbax.")
    if format == "peft" and (quantize or tokenizer or chat_template):
        raise Error("--format peft holds the adapters alone, without --quantize, --tokenizer or --chat-template.")
    start(hosts=hosts)
    from dsv2.checkpoint import check_can_save, open_checkpoint, save
    from dsv2.checkpoint.folder import FORMAT_VERSION
    from dsv2.text import Tokenizer

    *sources, folder = places if model is None else [model, *places]
    if len(sources) > 1:
        raise Error("convert takes one model, as --model or as the first argument, and then one folder.")
    check_can_save(folder, format, overwrite)
    checkpoint = open_checkpoint(*sources).with_adapter(adapter)
    if checkpoint.notice:
        notice(checkpoint.notice)
    assets = checkpoint.assets.with_files(tokenizer, chat_template)
    if tokenizer is not None:
        Tokenizer(assets)  # A bad file is refused now, not when the saved model is first used.
    loaded = checkpoint.load(dtype=dtype, mesh=mesh, quantize=quantize)
    loaded.assets = assets
    notice(f"Writing {folder}")
    _hide_orbax_tracebacks()
    save(loaded, folder, format=format, overwrite=overwrite)
    result = {"model": checkpoint.name, "folder": folder, "dtype": loaded.dtype.name, "format": format}
    version = {"format_version": FORMAT_VERSION} if format == "orbax" else {}
    form = loaded.dtype.name + ("" if quantize in (None, "none") else f", with {quantize} weights")
    saved = f"the adapters to {folder}" if format == "peft" else f"{checkpoint.name} to {folder} in {form}"
    show(json.dumps(result | version) if as_json else f"Saved {saved}.")


def _hide_orbax_tracebacks() -> None:
    """When a write fails, `save` says why. Orbax logs it too, and each write still in flight prints a traceback."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda report: None if str(report.exc_value) == "Event loop is closed" else usual(report)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)  # Writes that had not begun.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
