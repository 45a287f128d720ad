"""The second stage: the order of the examples, the learning rate, and the time that it has."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from huggingface_hub.utils.tqdm import tqdm

from foretell.core.errors import ForetellError, explained
from foretell.distill.evaluation import Evaluation
from foretell.distill.examples import Example
from foretell.distill.workspace import Workspace

if TYPE_CHECKING:
    from foretell.distill.trainer import Trainer

_EPOCHS = 3
_MOST_HELD_OUT = 64
_WARM_UP_STEPS = 10
_DECAY_SHARE = 0.5  # the last share of training, in which the learning rate falls to zero
_SAVE_SECONDS = 30


def split(examples: Sequence[Example]) -> tuple[Sequence[Example], Sequence[Example]]:
    """A tenth to evaluate on, and the rest to learn from."""
    if len(examples) < 2:
        raise ForetellError("the time ran out before two prompts were answered; raise --minutes")
    count = min(_MOST_HELD_OUT, max(1, len(examples) // 10))
    return examples[:count], examples[count:]


def train(
    workspace: Workspace,
    trainer: "Trainer",
    held_out: Sequence[Example],
    training_set: Sequence[Example],
    seed: int,
    gamma: int,
    deadline: float,
) -> tuple[Evaluation, Evaluation]:
    """Returns the evaluations before and after."""
    progress = workspace.progress

    def evaluated() -> Evaluation:
        return trainer.evaluate(tqdm(held_out, "Evaluating", leave=False, disable=None), gamma)

    if progress.before is None:
        start = workspace.now()
        progress.before = evaluated()._asdict()
        progress.training_began = workspace.now()
        progress.grading_seconds = progress.training_began - start
        workspace.save_progress()
    elif workspace.checkpoint.exists():
        with explained(f"{workspace.checkpoint} is damaged"):
            trainer.restore(workspace.checkpoint)

    shuffler = random.Random(seed)
    schedule = [
        example
        for _ in range(_EPOCHS)
        for example in shuffler.sample(training_set, len(training_set))
    ]
    _run_steps(workspace, trainer, schedule, deadline - 2 * progress.grading_seconds)
    if not trainer.steps:
        raise ForetellError("the time ran out before training began; raise --minutes to go on")
    return Evaluation(**progress.before), evaluated()


def _run_steps(
    workspace: Workspace, trainer: "Trainer", schedule: Sequence[Example], deadline: float
) -> None:
    """Until the schedule or the time ends. The learning rate decays towards the nearer."""
    began, saved = workspace.progress.training_began, workspace.now()
    with tqdm(desc="Training", total=len(schedule), initial=trainer.steps, disable=None) as bar:
        while trainer.steps < len(schedule) and (now := workspace.now()) < deadline:
            left = min(1 - trainer.steps / len(schedule), (deadline - now) / (deadline - began))
            rate = min(1, (trainer.steps + 1) / _WARM_UP_STEPS, left / _DECAY_SHARE)
            bar.set_postfix(loss=trainer.step(schedule[trainer.steps], rate), refresh=False)
            bar.update()
            if now - saved >= _SAVE_SECONDS:
                workspace.write(workspace.checkpoint, trainer.save)
                workspace.save_progress()
                saved = now
