"""The output file. Rows are appended one at a time, so that a killed job can go on."""

import os
import shutil
from collections.abc import Iterator
from enum import IntEnum
from io import FileIO
from pathlib import Path

from foretell.batch.layouts import Answer, Layout
from foretell.core.errors import ForetellError, explained
from foretell.core.system import IS_WINDOWS, try_lock

_FORMAT_1_PASSING = ("memory ran out while", "generation was stopped")  # it had no `retry` field


class Outcome(IntEnum):
    ANSWERED = 1
    CUT_OFF = 2  # answered up to a limit on its length
    FAILED = 3
    RETRY = 4  # failed for a reason that may be gone by the next run

    @staticmethod
    def of(answer: Answer) -> "Outcome":
        if error := answer.get("error"):
            may_pass = answer.get("retry") or str(error).startswith(_FORMAT_1_PASSING)
            return Outcome.RETRY if may_pass else Outcome.FAILED
        return Outcome.CUT_OFF if answer.get("finish_reason") == "length" else Outcome.ANSWERED


class Outcomes:
    """Of the input's lines, at a byte for each."""

    def __init__(self) -> None:
        self._marks = bytearray()

    def add(self, line: int, outcome: Outcome) -> None:
        self._marks += bytes(max(0, line + 1 - len(self._marks)))
        self._marks[line] = outcome

    def count(self, outcome: Outcome) -> int:
        return self._marks.count(outcome)

    def __contains__(self, line: int) -> bool:
        return line < len(self._marks) and bool(self._marks[line])

    def __len__(self) -> int:
        return len(self._marks) - self._marks.count(0)


class Output:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._layout = layout
        self.done = Outcomes()  # of the rows in the file
        if path.exists() and not path.is_file():
            raise ForetellError(f"{path} is not a regular file, which a job needs to be resumed")
        self._file = self._open(path)
        try:
            self._resume()
        except BaseException:
            self.close()
            raise

    def write(self, answer: Answer) -> None:
        header = b"" if self._file.seek(0, os.SEEK_END) else self._layout.header
        data = header + self._layout.encode(answer)
        with explained(f"cannot write {self._path}"):
            while data:  # unbuffered, or closing would meet a full disk again
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        self.done.add(answer["line"], Outcome.of(answer))

    def rows(self) -> Iterator[Answer]:
        with explained(f"{self._path} is damaged"):
            yield from (self._layout.decode(each) for each, _ in self._records() if each.strip())

    def close(self) -> None:
        self._file.close()

    def _open(self, path: Path) -> FileIO:
        with explained(f"cannot write {self._path}"):
            file = FileIO(path, "a+")
        if not try_lock(file):
            file.close()
            raise ForetellError(f"another job is writing {self._path}")
        return file

    def _records(self) -> Iterator[tuple[bytes, bool]]:
        header = self._layout.header
        with self._path.open("rb") as file:
            if not header.startswith(start := file.read(len(header))):
                raise self._foreign()
            yield from self._layout.split(file) if start == header else [(start, False)]

    def _resume(self) -> None:
        """Only this very job's unfinished last row, and its rows to retry, are ever removed."""
        torn, retries = b"", False
        for record, whole in self._records():
            torn = b"" if whole else record
            if record.strip() and not self._layout.is_ours(record, whole=whole):
                raise self._foreign()
            if record.strip() and whole:
                with explained(f"{self._path} is damaged"):
                    answer = self._layout.decode(record)
                    if (outcome := Outcome.of(answer)) is Outcome.RETRY:
                        retries = True
                    else:
                        self.done.add(answer["line"], outcome)
        if torn:
            self._file.truncate(self._path.stat().st_size - len(torn))
        if retries:
            self._remove_retries()

    def _foreign(self) -> ForetellError:
        return ForetellError(
            f"{self._path} holds something else, or a job with other prompts or settings, or with "
            "a model that has changed since, or was saved by another program; choose another output"
        )

    def _remove_retries(self) -> None:
        """Through a copy, so that the output is whole wherever the job is killed."""
        real = self._path.resolve()
        partial = real.with_name(f".{real.name}.partial")
        with explained(f"cannot write {self._path}"):
            try:
                with partial.open("wb") as copy:
                    copy.write(self._layout.header)
                    for record, _ in self._records():
                        if (
                            record.strip()
                            and Outcome.of(self._layout.decode(record)) is not Outcome.RETRY
                        ):
                            copy.write(record)
                    copy.flush()
                    os.fsync(copy.fileno())
                shutil.copymode(real, partial)
                self._take_over(partial, real)
            finally:
                partial.unlink(missing_ok=True)

    def _take_over(self, partial: Path, real: Path) -> None:
        """No other job can slip in. Windows replaces no open file, whether ours or another's."""
        if IS_WINDOWS:
            self._file.close()
            self._file = self._open(partial.replace(real))
        else:
            with self._file:
                self._file = self._open(partial)
                partial.replace(real)
