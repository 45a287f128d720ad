"""`foretell batch`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from huggingface_hub.utils.tqdm import tqdm
from typer import Argument, Exit, Option

from foretell.batch.answers import Answerer
from foretell.batch.layouts import JsonLines, Spreadsheet, kept_name
from foretell.batch.output import Outcome, Outcomes, Output, fingerprint
from foretell.cli.flags import (
    PROMPTS_HELP,
    ColumnFlags,
    DraftFlag,
    DraftFlags,
    MaxBatchFlag,
    ModelFlags,
    PromptFlags,
    RayFlags,
    SamplingFlags,
    deciding,
)
from foretell.cli.terminal import note
from foretell.cluster.workers import Answer, answer_on_cluster
from foretell.core.errors import ForetellError
from foretell.prompts.files import PromptFile, open_prompts
from foretell.runtime.runtime import EngineConfig

_PREFIX_BYTES = 1 << 30


def batch(
    prompts: Annotated[Path, Argument(help=PROMPTS_HELP)],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines or .csv; it is resumed.")],
    target: ModelFlags,
    drafting: DraftFlags,
    prompting: PromptFlags,
    reading: ColumnFlags,
    sampling: SamplingFlags,
    spreading: RayFlags,
    draft: DraftFlag = "auto",
    keep: Annotated[list[str] | None, Option(help="Columns to copy, such as a,b.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if any row failed.")] = False,
    max_batch: MaxBatchFlag = EngineConfig.max_batch,
) -> None:
    """Answer a file of prompts. After an interruption, the same command goes on."""
    options, is_table = sampling.options(), output.suffix.lower() == ".csv"
    if output.exists() and prompts.exists() and output.samefile(prompts):
        raise ForetellError("the output is the input; choose another")
    cluster, placed = spreading.place(target)
    parts = drafting.parse([draft], placed)[0]

    def start() -> Answer:
        runtime = placed.load(parts, EngineConfig(max_batch, _PREFIX_BYTES))
        to_prompt = prompting.for_model(runtime)
        return Answerer(runtime, to_prompt, options, prompting.system, not is_table).answers

    names = [name.strip() for each in keep or () for name in each.split(",")]
    with open_prompts(prompts, reading.columns(names)) as rows:
        survey = _Survey(rows)
        jobs = {2: fingerprint(survey.read(), *deciding(target.by_content(), prompting, options))}
        if not is_table and not names and output.exists():  # which a release may have begun
            legacy = ((row.line, row.content, row.id) for row in rows)
            jobs[1] = fingerprint(legacy, *deciding(target, prompting, options))
        layout = Spreadsheet(jobs, [*map(kept_name, survey.kept)]) if is_table else JsonLines(jobs)
        with closing(Output(output, layout)) as file:
            found, left = len(file.done), (row for row in rows if row.line not in file.done)
            if found < survey.count:
                answers = answer_on_cluster(cluster, start, [*left]) if cluster else start()(left)
                with closing(answers):
                    for answer in tqdm(answers, total=survey.count, initial=found, disable=None):
                        file.write(answer)
    _conclude(file.done, found, strict=strict)


@dataclass
class _Survey:
    """A first pass over the input, so that a file that cannot be read costs no model's time."""

    rows: PromptFile
    count: int = 0
    kept: dict[str, None] = field(default_factory=dict)  # the columns that answers will copy

    def read(self) -> Iterator[object]:
        """What decides each row's answer."""
        problem, usable, seen = None, False, set[str]()
        for row in self.rows:
            self.count += 1
            self.kept |= dict.fromkeys(row.kept)
            seen |= {name for name, value in row.kept.items() if value is not None}
            usable |= not row.error or bool(row.request)
            problem = problem or (row.error and f"line {row.line}: {row.error}")
            yield row.line, row.content, row.id, row.settings, row.kept, row.request
        if not usable:
            raise ForetellError(f"{self.rows.name} has no row that can be answered; {problem}")
        if absent := self.kept.keys() - seen:
            raise ForetellError(f"no row of {self.rows.name} has the column {min(absent)} to keep")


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
