"""`foretell chat`."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from foretell.api.llm import LLM
from foretell.cli.flags import DisplayFlags, DraftFlag, DraftFlags, ModelFlags, SamplingFlags
from foretell.cli.terminal import note, show_answer
from foretell.core.errors import ForetellError
from foretell.text.prompts import as_prompt
from foretell.text.tokenizer import Message


def chat(
    target: ModelFlags,
    drafting: DraftFlags,
    sampling: SamplingFlags,
    display: DisplayFlags,
    draft: DraftFlag = "auto",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Join the turns with no chat template.")] = False,
) -> None:
    """Talk with a model. Each turn reuses the cache of the turns before it."""
    options = sampling.options()
    options["trace"] = display.trace or display.color
    runtime = target.load(drafting.parse([draft], target)[0])
    if not raw and not runtime.reader.tokenizer.has_chat_template:
        note(f"{target.model} has no chat template, so the turns are run raw")
        raw = True
    with LLM(runtime) as llm:
        runtime.reader.read([0], options)  # a bad setting ends the command; a bad turn does not
        note("/clear starts afresh. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
        history: list[Message] = []
        for line in _lines():
            if line == "/clear":
                history = []
                continue
            turns = [*history, {"role": "user", "content": line}]
            joined = "\n".join(filter(None, [system, *(turn["content"] for turn in turns)]))
            prompt = joined if raw else as_prompt(turns, raw=False, system=system)
            try:
                with closing(llm.stream(prompt, **options)) as pieces:
                    result = show_answer(pieces, color=display.color, trace=display.trace)
                history = [*turns, result.message]
            except KeyboardInterrupt:
                note("Stopped; that turn is forgotten.")
            except ForetellError as error:
                note(f"foretell: {error}")


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
    with suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/exit":
            if line:
                yield line
