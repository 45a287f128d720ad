"""The commands. Text goes to standard output and everything else to standard error."""

import io
import sys
from typing import Annotated

import typer

from foretell import __version__
from foretell.cli.batch import batch
from foretell.cli.bench import bench
from foretell.cli.cache import cache
from foretell.cli.chat import chat
from foretell.cli.commands import add_command
from foretell.cli.distill import distill
from foretell.cli.models import models
from foretell.cli.pull import pull
from foretell.cli.run import run
from foretell.cli.serve import serve
from foretell.cli.terminal import log_notes, note
from foretell.core.errors import ForetellError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, chat, bench, batch, serve, distill, pull, models, cache):
    add_command(app, command)


@app.callback(invoke_without_command=True)
def foretell(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run open language models several times faster, with the same text."""
    if version or context.invoked_subcommand is None:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def main() -> None:
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):  # standard error has such a handler already
            stream.reconfigure(errors=errors)
    log_notes()
    try:
        status = app(prog_name="foretell", standalone_mode=False)
    except ForetellError as error:
        note(f"foretell: {error}")
        status = 1
    except typer.TyperException as error:
        note(f"foretell: {error.format_message()}")
        status = 2
    sys.exit(status)
