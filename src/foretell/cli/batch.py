"""`foretell batch`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from huggingface_hub.utils.tqdm import tqdm
from typer import Argument, Option

from foretell.api.runtime import Sharing
from foretell.batch.answers import answer_rows
from foretell.batch.output import Output, fingerprint
from foretell.cli.flags import (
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
from foretell.cluster.workers import Answerer, answer_on_cluster
from foretell.core.errors import ForetellError
from foretell.text.prompts import read_rows

_PREFIX_BYTES = 1 << 30


def batch(
    prompts: Annotated[Path, Argument(help="JSON Lines, or a prompt on each line.")],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines; resumed if it exists.")],
    target: ModelFlags,
    drafting: DraftFlags,
    framing: PromptFlags,
    sampling: SamplingFlags,
    spreading: RayFlags,
    draft: DraftFlag = "auto",
    max_batch: MaxBatchFlag = Sharing.max_batch,
) -> None:
    """Answer a file of prompts. After an interruption, the same command goes on."""
    rows, options = list(read_rows(prompts)), sampling.options()
    if output.exists() and output.samefile(prompts):
        raise ForetellError("the output is the input; choose another")
    formats = {1: target, 2: target.by_content()}
    jobs = {key: fingerprint(deciding(rows, formats[key], framing, sampling)) for key in formats}

    cluster, target = spreading.place(target)
    parts = drafting.parse([draft], target)[0]

    def start() -> Answerer:
        runtime = target.load(parts, Sharing(max_batch, _PREFIX_BYTES))
        to_prompt = framing.for_model(runtime)
        return lambda some: answer_rows(runtime, some, to_prompt, options)

    with closing(Output(output, jobs)) as file:
        left, errors, retries = [row for row in rows if row.line not in file.done], 0, 0
        if left:
            answers = answer_on_cluster(cluster, start, left) if cluster else start()(left)
            with closing(answers):
                for answer in tqdm(answers, total=len(rows), initial=len(file.done), disable=None):
                    file.write(answer)
                    errors += "error" in answer
                    retries += "retry" in answer
    note(f"{len(left)} rows written, {errors} of them errors; {len(file.done)} were there already")
    if retries:
        note(f"{retries} of those errors may pass, and the same command will try those rows again")
