"""`foretell run`."""

import io
import json
import sys
from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from foretell.api.llm import LLM
from foretell.cli.flags import (
    DisplayFlags,
    DraftFlag,
    DraftFlags,
    JsonFlag,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
)
from foretell.cli.terminal import show_answer
from foretell.core.errors import ForetellError, explained
from foretell.core.results import as_dict


def run(
    target: ModelFlags,
    drafting: DraftFlags,
    framing: PromptFlags,
    sampling: SamplingFlags,
    display: DisplayFlags,
    prompt: Annotated[str | None, Argument(help="Standard input if left out.")] = None,
    draft: DraftFlag = "auto",
    as_json: JsonFlag = False,
    logprobs: Annotated[bool, Option("--logprobs", help="Add them to --json.")] = False,
    top_logprobs: Annotated[int, Option(help="Add so many alternatives to --json.")] = 0,
) -> None:
    """Answer one prompt."""
    text = _standard_input(raw=framing.raw) if prompt in (None, "-") else prompt
    if not text:
        raise ForetellError("the prompt is empty: give it as an argument or on standard input")
    options = sampling.options()
    options.update({"logprobs": logprobs, "top_logprobs": top_logprobs})
    options["trace"] = display.trace or display.color
    runtime = target.load(drafting.parse([draft], target)[0])
    with LLM(runtime) as llm:
        framed = framing.for_model(runtime)(text)
        if as_json:
            print(json.dumps(as_dict(llm.generate(framed, **options))))
        else:
            with closing(llm.stream(framed, **options)) as pieces:
                show_answer(pieces, color=display.color, trace=display.trace)


def _standard_input(*, raw: bool) -> str:
    if sys.stdin.isatty():
        return ""
    with explained("cannot read standard input as UTF-8 text"):
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read()
    return text.removesuffix("\n") if raw else text.strip()
