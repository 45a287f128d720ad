"""The output file: JSON Lines that are appended one at a time, so that a killed job can go on.

Every row starts with the format's version and the job's fingerprint.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError, explained

_BOM = b"\xef\xbb\xbf"
_FORMAT_1_PASSING = ("memory ran out while", "generation was stopped")  # it had no `retry` field


def fingerprint(job: object) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]


def _is_passing(row: Mapping[str, Any]) -> bool:
    """Whether it failed for a reason that may be gone by now."""
    return bool(row.get("retry")) or str(row.get("error")).startswith(_FORMAT_1_PASSING)


class Lines:
    """A set of line numbers, at a byte for each."""

    def __init__(self) -> None:
        self._marks = bytearray()

    def add(self, line: int) -> None:
        self._marks += bytes(max(0, line + 1 - len(self._marks)))
        self._marks[line] = 1

    def __contains__(self, line: int) -> bool:
        return line < len(self._marks) and bool(self._marks[line])

    def __len__(self) -> int:
        return self._marks.count(1)


class Output:
    def __init__(self, path: Path, jobs: Mapping[int, str]) -> None:
        """`jobs` has the job's fingerprint in each format. A file keeps the format that it has,
        and a new one gets the latest."""
        self._path = path
        self._stamps = [{"format": each, "job": jobs[each]} for each in sorted(jobs, reverse=True)]
        self.done = Lines()  # of the input
        self._file = self._open(path)
        try:
            self._resume()
        except BaseException:
            self.close()
            raise

    def write(self, row: Mapping[str, Any]) -> None:
        data = json.dumps(self._stamps[0] | dict(row)).encode() + b"\n"
        with explained(f"cannot write {self._path}"):
            while data:  # unbuffered, or closing would meet a full disk again
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())

    def rows(self) -> Iterator[dict[str, Any]]:
        with explained(f"{self._path} is damaged"):
            yield from (json.loads(line) for line in self._lines() if line.strip())

    def close(self) -> None:
        self._file.close()

    def _open(self, path: Path) -> FileIO:
        with explained(f"cannot write {self._path}"):
            file = FileIO(path, "a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ForetellError(f"another job is writing {self._path}") from None
        return file

    def _lines(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from (line.removeprefix(_BOM) for line in file)

    def _resume(self) -> None:
        """Only this very job's unfinished last row, and its rows to retry, are ever removed."""
        torn, retries = b"", False
        for line in self._lines():
            whole = line.endswith(b"\n")
            torn = b"" if whole else line
            if line.strip():
                self._match_stamp(line.strip(), whole=whole)
            if line.strip() and whole:
                with explained(f"{self._path} is damaged"):
                    if _is_passing(row := json.loads(line)):
                        retries = True
                    else:
                        self.done.add(row["line"])
        if torn:
            self._file.truncate(self._path.stat().st_size - len(torn))
        if retries:
            self._remove_retries()

    def _match_stamp(self, line: bytes, *, whole: bool) -> None:
        def matches(stamp: Mapping[str, object]) -> bool:
            start = json.dumps(stamp).encode()[:-1]
            return line.startswith(start) or (not whole and start.startswith(line))

        self._stamps = list(filter(matches, self._stamps))
        if not self._stamps:
            raise ForetellError(
                f"{self._path} holds something else, or a job with other prompts or settings, or "
                "with a model that has changed since; choose another output"
            )

    def _remove_retries(self) -> None:
        """Through a copy, so that the output is whole wherever the job is killed."""
        real = self._path.resolve()
        partial = real.with_name(f".{real.name}.partial")
        with self._file, explained(f"cannot write {self._path}"):
            self._file = self._open(partial)
            try:
                with partial.open("wb") as copy:
                    rows = (line for line in self._lines() if line.strip())
                    copy.writelines(row for row in rows if not _is_passing(json.loads(row)))
                os.fsync(self._file.fileno())
                shutil.copymode(real, partial)
                partial.replace(real)
            finally:
                partial.unlink(missing_ok=True)
