"""The `dsv2` command. Each command imports JAX inside its function, so that `--help` answers at once."""

import io
import sys

import typer

from dsv2.cli import bench, chat, convert, doctor, generate, perplexity
from dsv2.cli.terminal import notice
from dsv2.errors import Error

app = typer.Typer(
    help="Run DeepSeek-V2 and its descendants.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(perplexity.perplexity)
app.command()(convert.convert)
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. A refusal is one short message and exit status 2."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")  # The same bytes whatever the locale.
    try:
        app(arguments, prog_name="dsv2")
    except Error as error:
        notice(f"error: {error}")
        sys.exit(2)
