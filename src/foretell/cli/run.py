"""`foretell run`."""

import json
import select
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foretell.api import LLM
from foretell.cli.flags import (
    DiskFlags,
    DisplayFlags,
    DraftFlag,
    JsonFlag,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
)
from foretell.cli.terminal import note, note_limit, show_answer, show_prefill, summary
from foretell.core.errors import ForetellError
from foretell.core.results import as_dict
from foretell.prompts.files import STANDARD_INPUT, read_text

_NAMES_OF_INPUT = {STANDARD_INPUT, Path("/dev/stdin"), Path("/dev/fd/0")}
_QUIET_SECONDS = 3  # after which a user may wonder why nothing happens


def run(
    target: ModelFlags,
    prompting: PromptFlags,
    sampling: SamplingFlags,
    display: DisplayFlags,
    disk: DiskFlags,
    prompt: Annotated[str | None, Argument(help="What is piped in goes before it.")] = None,
    file: Annotated[list[Path] | None, Option(help="Add its text; - is standard input.")] = None,
    draft: DraftFlag = "auto",
    as_json: JsonFlag = False,
    logprobs: Annotated[bool, Option("--logprobs", help="Add them to --json.")] = False,
    top_logprobs: Annotated[int, Option(help="Add so many alternatives to --json.")] = 0,
) -> None:
    """Answer one prompt."""
    files = file or []
    is_taken = _NAMES_OF_INPUT.intersection([*files, sampling.schema, sampling.prediction])
    piped = "" if is_taken else _piped(raw=prompting.raw)
    if prompt == "-" or (prompt is None and not files):
        prompt, piped = piped if prompting.raw else piped.strip(), ""
    # The question comes last, so that several about one file share its cached prefix.
    named = len(files) + bool(piped) > 1
    texts = [_text_of(path, raw=prompting.raw, named=named) for path in files]
    text = "\n\n".join(filter(None, [*texts, piped, prompt]))
    if not text:
        raise ForetellError("the prompt is empty: give it as an argument or on standard input")
    options = sampling.options()
    options.update({"logprobs": logprobs, "top_logprobs": top_logprobs})
    options["trace"] = display.trace or display.color
    model = target.loader(draft, late_drafts=True, **disk.config)()
    model.on_prefill = show_prefill
    with LLM(model) as llm:
        framed = prompting.for_tokenizer(model.tokenizer)(text)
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


def _piped(*, raw: bool) -> str:
    """The text on standard input, unless that is a terminal or is closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError):  # not every stream can be polled
        if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
            note("Waiting for standard input; </dev/null says that there is none")
    return _text_of(STANDARD_INPUT, raw=raw)
