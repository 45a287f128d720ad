"""The first stage: the target's answers, with its likeliest tokens at each place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from huggingface_hub.utils.tqdm import tqdm

from foretell.core.errors import AnswerError
from foretell.core.results import Piece
from foretell.distill.workspace import Workspace
from foretell.engine.job import Job, cancel
from foretell.runtime.loaded import LoadedModel
from foretell.settings.options import Options
from foretell.text.tokenizer import Prompt

_TOP = 16


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]
    best: list[list[int]]  # [place in the answer][rank]
    logprobs: list[list[float]]  # likewise


def read_examples(workspace: Workspace, lines: Sequence[int]) -> dict[int, Example]:
    """In the order of `lines`, since answers are written in whatever order they end."""
    rows = {row["line"]: row for row in workspace.answers.rows()}
    return {n: Example(*(rows[n][field] for field in Example._fields)) for n in lines if n in rows}


def write_examples(
    workspace: Workspace,
    model: LoadedModel,
    prompts: Mapping[int, Prompt],
    options: Options,
    deadline: float,
) -> None:
    """Answer the prompts, given by line, in order. At the deadline, answers are cut short."""
    done = workspace.answers.done
    left = {line: prompt for line, prompt in prompts.items() if line not in done}
    answers = _answer(model, left, options | {"top_logprobs": _TOP}, workspace, deadline)
    for row in tqdm(answers, "Answering", len(prompts), initial=len(done), disable=None):
        workspace.answers.write(row)
        workspace.save_progress()


def _answer(
    model: LoadedModel,
    prompts: Mapping[int, Prompt],
    options: Options,
    workspace: Workspace,
    deadline: float,
) -> Iterator[dict[str, Any]]:
    waiting = list(prompts)[::-1]
    running: dict[Job, tuple[int, list[Piece]]] = {}
    news = SimpleQueue[Job]()
    with suppress(Empty):
        while (waiting or running) and (seconds := deadline - workspace.now()) > 0:
            while waiting and len(running) < model.engine.config.max_batch:
                line = waiting.pop()
                (job,) = model.submit([model.request(prompts[line], options)], notify=news.put)
                running[job] = (line, [])
            job = news.get(timeout=seconds)
            line, pieces = running[job]
            with suppress(AnswerError):  # a broken answer still shows what the target writes
                pieces.append(job.receive())
                if not pieces[-1].result:
                    continue
            del running[job]
            if pieces:
                yield _row(job, line, pieces)
    cancel(running)
    yield from (_row(job, line, pieces) for job, (line, pieces) in running.items() if pieces)


def _row(job: Job, line: int, pieces: Sequence[Piece]) -> dict[str, Any]:
    tops = [top for piece in pieces for top in piece.top_logprobs or ()]
    example = Example(
        list(job.request.prompt),
        [token for piece in pieces for token in piece.tokens],
        [list(top) for top in tops],
        [[round(logprob, 3) for logprob in top.values()] for top in tops],
    )
    return {"line": line, **example._asdict()}
