"""`foretell distill`."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from foretell.batch.fingerprints import WHOLE_ROWS, as_earlier, deciding, fingerprint, prompt_of
from foretell.bench.cases import load_cases
from foretell.checkpoints.draft_record import DraftRecord
from foretell.cli.commands import flag_of
from foretell.cli.flags import (
    PROMPTS_HELP,
    DraftFlags,
    FileFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    check_flags_reach,
)
from foretell.cli.terminal import print_table
from foretell.core.errors import ForetellError
from foretell.distill import job
from foretell.distill.evaluation import Evaluation
from foretell.runtime.downloads import automatic_draft
from foretell.settings.drafts import DraftModel
from foretell.settings.options import Options
from foretell.settings.spec import ModelSpec

_DEFAULTS: Options = {"max_tokens": 256, "temperature": 0, "seed": 0}


def distill(
    prompts: Annotated[Path, Option(help=PROMPTS_HELP)],
    output: Annotated[Path, Option("--output", "-o", help="A new folder, or an unfinished one.")],
    target: ModelFlags,
    prompting: PromptFlags,
    reading: FileFlags,
    sampling: SamplingFlags,
    draft: Annotated[str, Option(help="auto, self, a hub id or a folder.")] = "auto",
    minutes: Annotated[float, Option(min=0, help="For the whole job.")] = 30,
    limit: Annotated[int | None, Option(min=2, help="Prompts, from each task in turn.")] = None,
    parallel: Annotated[
        bool, Option("--parallel", help="Teach it to draft --gamma tokens in one pass.")
    ] = False,
) -> None:
    """Train an adapter with which a draft guesses the target's answers more often."""
    if not importlib.util.find_spec("peft"):
        raise ForetellError('training is an extra: pip install "foretell[train]"')
    rows = load_cases(prompts, limit, reading.columns(), reading.format)
    spec, drafting = target.spec, target.drafting
    chosen = _one_model(drafting, draft, spec)
    if len(rows) < 2:
        raise ForetellError(f"{prompts} needs at least two prompts, since one is set aside")

    options = sampling.options()
    if not any(output.glob("*")):  # the fingerprint holds a job that has begun to its flags
        for row in rows:
            check_flags_reach(row, prompting, options)
    choice = [chosen.name, chosen.adapter, chosen.exit_layer, chosen.skip_layers, chosen.gamma]
    settings = [*deciding(spec, prompting.system, prompting.raw, options), choice]
    settings += ["parallel"] if parallel else []
    plan = job.Plan(
        [
            fingerprint(map(prompt_of, rows), *settings, WHOLE_ROWS),
            fingerprint(map(prompt_of, map(as_earlier, rows)), *settings),
        ],
        spec,
        target.config,
        prompting.for_tokenizer,
        replace(chosen, device=drafting.draft_device or spec.device),
        {**_DEFAULTS, **options},
        60 * minutes,
        parallel,
    )
    _report(job.distill(plan, rows, output))


def _one_model(drafting: DraftFlags, draft: str, spec: ModelSpec) -> DraftModel:
    for name in ("confidence", "draft_backend"):
        if getattr(drafting, name) is not None:
            raise ForetellError(f"{flag_of(name)} has no part in training")
    sibling = automatic_draft(spec) if draft == "auto" else None
    match drafting.parse([sibling or draft], spec)[0]:
        case [DraftModel() as model]:
            return model
    raise ForetellError("--draft must name one model to train: a hub id, a folder or self")


def _report(record: DraftRecord) -> None:
    evaluations = {when: Evaluation(**record.held_out[when]) for when in ("before", "after")}
    drafts = "chains" if record.pard_token is None else "blocks"
    print_table(
        f"On the prompts set aside, with {drafts} of {record.held_out['gamma']}",
        ["", "first token accepted", "accepted", "tokens/pass"],
        (
            [when, f"{first:.0%}", f"{accepted:.0%}", f"{tokens:.2f}"]
            for when, (first, accepted, tokens) in evaluations.items()
        ),
    )
    if evaluations["after"].tokens_per_pass <= evaluations["before"].tokens_per_pass:
        print("The adapter is no better than the draft alone. More prompts or minutes may help.")
