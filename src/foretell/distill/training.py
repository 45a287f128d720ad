"""The second stage: the order of the lessons, the pace of learning, and the time that it has."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from huggingface_hub.utils.tqdm import tqdm

from foretell.core.errors import ForetellError, explained
from foretell.distill.grades import Grade, grade
from foretell.distill.lessons import Lesson
from foretell.distill.workspace import Workspace

if TYPE_CHECKING:
    from foretell.distill.student import Student

_EPOCHS = 3
_MOST_HELD_OUT = 64
_WARM_UP_STEPS = 10
_COOLING = 0.5  # the last share of training, in which the pace falls to nothing
_SAVE_SECONDS = 30


def split(lessons: Sequence[Lesson]) -> tuple[Sequence[Lesson], Sequence[Lesson]]:
    """A tenth to grade on, and the rest to learn from."""
    if len(lessons) < 2:
        raise ForetellError("the time ran out before two prompts were answered; raise --minutes")
    count = min(_MOST_HELD_OUT, max(1, len(lessons) // 10))
    return lessons[:count], lessons[count:]


def train(
    workspace: Workspace,
    student: "Student",
    held_out: Sequence[Lesson],
    taught: Sequence[Lesson],
    seed: int,
    gamma: int,
    deadline: float,
) -> tuple[Grade, Grade]:
    """Returns the grades before and after."""
    progress = workspace.progress

    def graded() -> Grade:
        return grade(map(student.hits, tqdm(held_out, "Grading", leave=False, disable=None)), gamma)

    if progress.before is None:
        start = workspace.now()
        progress.before = graded()._asdict()
        progress.training_began = workspace.now()
        progress.grading_seconds = progress.training_began - start
        workspace.save_progress()
    elif workspace.checkpoint.exists():
        with explained(f"{workspace.checkpoint} is damaged"):
            student.restore(workspace.checkpoint)

    shuffler = random.Random(seed)
    course = [lesson for _ in range(_EPOCHS) for lesson in shuffler.sample(taught, len(taught))]
    _take(workspace, student, course, deadline - 2 * progress.grading_seconds)
    if not student.steps:
        raise ForetellError("the time ran out before training began; raise --minutes to go on")
    return Grade(**progress.before), graded()


def _take(
    workspace: Workspace, student: "Student", course: Sequence[Lesson], deadline: float
) -> None:
    """It ends with the course or with the time, and cools towards whichever is nearer."""
    began, saved = workspace.progress.training_began, workspace.now()
    with tqdm(desc="Training", total=len(course), initial=student.steps, disable=None) as bar:
        while student.steps < len(course) and (now := workspace.now()) < deadline:
            left = min(1 - student.steps / len(course), (deadline - now) / (deadline - began))
            pace = min(1, (student.steps + 1) / _WARM_UP_STEPS, left / _COOLING)
            bar.set_postfix(loss=student.learn(course[student.steps], pace), refresh=False)
            bar.update()
            if now - saved >= _SAVE_SECONDS:
                workspace.write(workspace.checkpoint, student.save)
                workspace.save_progress()
                saved = now
