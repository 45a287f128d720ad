"""The output folder. Unfinished work lies in a folder inside it, so that a killed job can go on."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from foretell.batch.layouts import JsonLines, Stamp
from foretell.batch.output import Output
from foretell.checkpoints import draft_record
from foretell.checkpoints.draft_record import DraftRecord
from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained
from foretell.core.system import IS_WINDOWS

_UNFINISHED = "foretell_unfinished"
_STAGED = "adapter"  # inside it; once this exists, the files beside it are the job's own


@dataclass
class Progress:
    seconds: float = 0.0  # spent, over all the runs of the job
    answered: bool = False  # the examples are then fixed
    before: dict[str, Any] | None = None  # the untrained draft's evaluation
    grading_seconds: float = 0.0
    training_began: float = 0.0  # on the job's clock


def finished(path: Path, jobs: Sequence[str]) -> DraftRecord | None:
    """The record of this job, if it has ended. A folder that holds anything else is refused."""
    with explained(f"cannot write {path}"):
        names = os.listdir(path) if path.exists() else []
    if (path / _UNFINISHED / _STAGED).is_dir() or set(names) <= {_UNFINISHED, ".DS_Store"}:
        return None
    record = DraftRecord.read(Folder.find(path))
    if record is None or record.job not in jobs:
        raise ForetellError(
            f"{path} holds something else, or a job with other prompts or settings; "
            "choose another output"
        )
    return record


class Workspace:
    """The answers' file carries the job's fingerprint, the format's version and the lock."""

    def __init__(self, path: Path, jobs: Sequence[str]) -> None:
        self._path, self._inner = path, path / _UNFINISHED
        with explained(f"cannot write {path}"):
            self._inner.mkdir(parents=True, exist_ok=True)
        self.answers = Output(
            self._inner / "answers.jsonl", JsonLines(Stamp(1, job) for job in jobs)
        )
        self.checkpoint = self._inner / "training.safetensors"
        self._progress_file = self._inner / "progress.json"
        self.progress = Progress()
        if self.answers.done and self._progress_file.exists():
            with explained(f"{self._progress_file} is damaged"):
                self.progress = Progress(**json.loads(self._progress_file.read_bytes()))
        self._origin = time.monotonic() - self.progress.seconds

    def now(self) -> float:
        """The job's clock, in seconds."""
        return time.monotonic() - self._origin

    def save_progress(self) -> None:
        self.progress.seconds = self.now()
        text = json.dumps(asdict(self.progress))
        self.write(self._progress_file, lambda path: path.write_text(text))

    def write(self, path: Path, fill: Callable[[Path], object]) -> None:
        """`path` is whole or as it was, wherever the job is killed."""
        partial = self._inner / "partial"
        with explained(f"cannot write {path}"):
            fill(partial)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)

    def finish(self, save_adapter: Callable[[Path], object], record: DraftRecord) -> None:
        staged = self._inner / _STAGED
        with explained(f"cannot write {self._path}"):
            save_adapter(staged)
            for name in ("adapter_model.safetensors", "adapter_config.json"):
                self.write(self._path / name, (staged / name).replace)
            self.write(
                self._path / draft_record.FILE, lambda path: path.write_text(record.as_json())
            )
            if IS_WINDOWS:  # which moves no folder with an open file
                self.close()
            shutil.rmtree(self._inner.replace(self._path / f".{_UNFINISHED}"))

    def close(self) -> None:
        self.answers.close()
