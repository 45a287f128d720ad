"""The commands. Text goes to standard output and everything else to standard error."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

import foretell
from foretell.core.errors import ForetellError

# Each is the function of that name in the file of that name. Only the one that runs is imported.
COMMANDS = {
    "run": "Answer one prompt.",
    "chat": "Talk with a model.",
    "bench": "Compare drafters on your own prompts.",
    "batch": "Answer a file of prompts.",
    "serve": "Serve OpenAI's and Anthropic's APIs.",
    "launch": "Start a coding agent on a local model.",
    "distill": "Train a draft to follow a model.",
    "pull": "Download a model and its draft.",
    "models": "List the models on this machine.",
    "rm": "Delete a model that was downloaded from the hub.",
    "cache": "Show or clear the prompts that are kept on disk.",
    "doctor": "Print what a bug report needs.",
}


def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run open language models several times faster, with the same text."""
    if version or context.invoked_subcommand is None:
        print(foretell.__version__ if version else context.get_help())
        raise typer.Exit


def new_app(chosen: str | None) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(_overview)
    for name, summary in COMMANDS.items():
        if name == chosen:
            from foretell.cli.commands import add_command
            from foretell.cli.terminal import log_notes

            log_notes()
            add_command(app, getattr(import_module(f"{__name__}.{name}"), name))
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _prepare_streams() -> None:
    """On Windows, a pipe would take the legacy code page and gain carriage returns."""
    encoding = "utf-8" if sys.platform == "win32" else None
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
    if sys.platform == "win32":
        from colorama import just_fix_windows_console

        just_fix_windows_console()


def main() -> None:
    _prepare_streams()
    app = new_app(next((word for word in sys.argv[1:] if not word.startswith("-")), None))
    try:
        sys.exit(app(prog_name="foretell", standalone_mode=False))
    except ForetellError as error:
        problem, status = str(error), 1
    except typer.TyperException as error:
        problem, status = error.format_message(), 2
    from foretell.cli.terminal import note

    note(f"foretell: {problem}")
    sys.exit(status)
