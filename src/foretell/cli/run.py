"""`foretell run`."""

import json
import os
import stat
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foretell.api import LLM
from foretell.cli.flags import (
    DisplayFlags,
    DraftFlag,
    DraftFlags,
    JsonFlag,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
)
from foretell.cli.terminal import note, note_limit, show_answer, summary
from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.prompts.files import STANDARD_INPUT, read_text


def run(
    target: ModelFlags,
    drafting: DraftFlags,
    prompting: PromptFlags,
    sampling: SamplingFlags,
    display: DisplayFlags,
    prompt: Annotated[str | None, Argument(help="Standard input if left out.")] = None,
    file: Annotated[list[Path] | None, Option(help="Add its text; - is standard input.")] = None,
    draft: DraftFlag = "auto",
    as_json: JsonFlag = False,
    logprobs: Annotated[bool, Option("--logprobs", help="Add them to --json.")] = False,
    top_logprobs: Annotated[int, Option(help="Add so many alternatives to --json.")] = 0,
) -> None:
    """Answer one prompt."""
    files = file or []
    if prompt == "-" or (prompt is None and not files):
        prompt = "" if sys.stdin.isatty() else _text_of(STANDARD_INPUT, raw=prompting.raw)
        prompt = prompt if prompting.raw else prompt.strip()
    elif STANDARD_INPUT not in files and _is_piped():
        note("The text on standard input is left unread; --file - adds it to the prompt")
    # The question comes last, so that several about one file share its cached prefix.
    texts = [_text_of(path, raw=prompting.raw, named=len(files) > 1) for path in files]
    text = "\n\n".join(filter(None, [*texts, prompt]))
    if not text:
        raise ForetellError("the prompt is empty: give it as an argument or on standard input")
    options = sampling.options()
    options.update({"logprobs": logprobs, "top_logprobs": top_logprobs})
    options["trace"] = display.trace or display.color
    runtime = target.load(drafting.parse([draft], target)[0])
    with LLM(runtime) as llm:
        framed = prompting.for_model(runtime)(text)
        if as_json:
            result = llm.generate(framed, **options)
            print(json.dumps(as_dict(result)))
            note_limit(result, llm.max_context)
        else:
            with closing(llm.stream(framed, **options)) as pieces:
                result = show_answer(pieces, color=display.color, trace=display.trace)
            note_limit(result, llm.max_context)
            note(summary(result.stats))


def _text_of(path: Path, *, raw: bool, named: bool = False) -> str:
    text = read_text(path)
    text = text.removesuffix("\n") if raw else text.strip("\n").rstrip()
    return f"{path}:\n{text}" if named and path != STANDARD_INPUT else text


def _is_piped() -> bool:
    """Whether standard input is a pipe or a file. Reading it could take a shell loop's lines."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):  # it is closed
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
