"""`foretell batch`."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from huggingface_hub.utils.tqdm import tqdm
from typer import Argument, Exit, Option

from foretell.batch.answers import Answerer
from foretell.batch.fingerprints import (
    WHOLE_ROWS,
    all_of,
    as_earlier,
    by_content,
    deciding,
    fingerprint,
    prompt_of,
)
from foretell.batch.layouts import JsonLines, Spreadsheet, Stamp, kept_name
from foretell.batch.output import Outcome, Outcomes, Output
from foretell.batch.survey import Survey
from foretell.checkpoints.gguf import ollama
from foretell.cli.flags import (
    PROMPTS_HELP,
    DiskFlags,
    DraftFlag,
    FileFlags,
    MaxBatchFlag,
    ModelFlags,
    PromptFlags,
    RayFlags,
    SamplingFlags,
    check_flags_reach,
)
from foretell.cli.terminal import note
from foretell.cluster.workers import Answer, answer_on_cluster
from foretell.core.errors import ForetellError
from foretell.prompts.files import STANDARD_INPUT, WORKBOOKS, open_prompts
from foretell.prompts.rows import Row
from foretell.runtime.sizes import check_download
from foretell.settings.spec import EngineConfig

_PREFIX_BYTES = 1 << 30
_UNWRITTEN = (".tsv", ".tab", ".parquet", *WORKBOOKS)


def batch(
    prompts: Annotated[Path, Argument(help=PROMPTS_HELP)],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines or .csv; it is resumed.")],
    target: ModelFlags,
    prompting: PromptFlags,
    reading: FileFlags,
    sampling: SamplingFlags,
    spreading: RayFlags,
    disk: DiskFlags,
    draft: DraftFlag = "auto",
    keep: Annotated[list[str] | None, Option(help="Columns to copy, such as a,b.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if any row failed.")] = False,
    max_batch: MaxBatchFlag = EngineConfig.max_batch,
) -> None:
    """Answer a file of prompts. After an interruption, the same command goes on."""
    options, is_table = sampling.options(), output.suffix.lower() == ".csv"
    is_begun = os.path.isfile(output) and output.stat().st_size > 0
    if is_begun and prompts.exists() and output.samefile(prompts):
        raise ForetellError("the output is the input; choose another")
    if output == STANDARD_INPUT or (output.suffix.lower() in _UNWRITTEN and not is_begun):
        raise ForetellError(f"the output must be a file of JSON Lines or a .csv, not {output}")
    (cluster, placed), spec = spreading.place(target), target.spec
    load = placed.loader(draft, max_batch=max_batch, prefix_bytes=_PREFIX_BYTES, **disk.config)

    def start() -> Answer:
        model = load()
        to_prompt = prompting.for_tokenizer(model.tokenizer)
        return Answerer(model, to_prompt, options, prompting.system, not is_table).answers

    def check(row: Row) -> None:
        if not is_begun:  # the fingerprint holds a job that has begun to its flags
            check_flags_reach(row, prompting, options)

    names = [name.strip() for each in keep or () for name in each.split(",")]
    with open_prompts(prompts, reading.columns(names), reading.format) as rows:
        survey = Survey(rows, check)
        if not cluster:
            check_download(spec)  # the fingerprint fetches a GGUF file
        settings = deciding(by_content(spec), prompting.system, prompting.raw, options)
        stamps = [
            Stamp(2, fingerprint(survey.read(), *settings, WHOLE_ROWS, *_modelfile(spec.model)))
        ]
        if is_begun:
            stamps += [Stamp(2, fingerprint(map(all_of, map(as_earlier, rows)), *settings))]
        if is_begun and not is_table and not names:
            by_name = deciding(spec, prompting.system, prompting.raw, options)
            stamps += [Stamp(1, fingerprint(map(prompt_of, map(as_earlier, rows)), *by_name))]
        if survey.settings:
            note(f"Rows set their own {', '.join(sorted(survey.settings))}")
        kept = [*map(kept_name, survey.kept)]
        layout = Spreadsheet(stamps, kept) if is_table else JsonLines(stamps)
        with closing(Output(output, layout)) as file:
            if layout.stamps[0] != stamps[0]:
                _note_misread(rows, file.done)
            found, left = len(file.done), (row for row in rows if row.line not in file.done)
            if found < survey.count:
                answers = answer_on_cluster(cluster, start, [*left]) if cluster else start()(left)
                with closing(answers):
                    for answer in tqdm(answers, total=survey.count, initial=found, disable=None):
                        file.write(answer)
    _conclude(file.done, found, strict=strict)


def _modelfile(name: str) -> list[object]:
    """An Ollama model's own defaults decide the answers too."""
    if not name.startswith(ollama.PREFIX):
        return []
    return [asdict(ollama.find(name).modelfile)]


def _note_misread(rows: Iterable[Row], done: Outcomes) -> None:
    """Stored answers are never thrown away, so the user chooses whether to answer them again."""
    if line := next((row.line for row in rows if row.earlier and row.line in done), None):
        note(
            "An earlier release began this output, and read the system prompt or the settings of "
            f"rows such as line {line} differently; choose another output to answer them again"
        )


def _conclude(done: Outcomes, found: int, *, strict: bool) -> None:
    whole, cut_off, failed, retries = map(done.count, Outcome)
    if retries:
        note(f"{retries} of the errors may pass, and the same command will try those rows again")
    earlier = f"; {found} of them were there already" if found else ""
    note(
        f"{len(done)} rows: {whole} answered, {cut_off} cut off, {failed + retries} failed{earlier}"
    )
    if not whole + cut_off or (strict and failed + retries):
        raise Exit(1)
