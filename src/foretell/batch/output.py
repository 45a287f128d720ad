"""The output file: JSON Lines that are only ever appended, so that a killed job can go on.

Every row starts with the format's version and the job's fingerprint.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError, explained

FORMAT = 1


def fingerprint(job: object) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()[:16]


class Output:
    def __init__(self, path: Path, job: str) -> None:
        self._path = path
        self._stamp = {"format": FORMAT, "job": job}
        with explained(f"cannot write {path}"):
            self._file = path.open("a+b")
        try:
            self._lock()
            self._resume()
            self.done = {row.get("line") for row in self.rows()}  # the input's lines
        except BaseException:
            self.close()
            raise

    def write(self, row: Mapping[str, Any]) -> None:
        with explained(f"cannot write {self._path}"):
            self._file.write(json.dumps(self._stamp | dict(row)).encode() + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())

    def rows(self) -> list[dict[str, Any]]:
        with explained(f"{self._path} is damaged"):
            return [json.loads(row) for row in self._path.read_bytes().splitlines() if row.strip()]

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ForetellError(f"another job is writing {self._path}") from None

    def _resume(self) -> None:
        """Only an unfinished last row of this very job is ever removed."""
        self._file.seek(0)
        data = self._file.read()
        *whole, torn = data.removeprefix(b"\xef\xbb\xbf").split(b"\n")
        rows = [row for row in whole if row.strip()]
        stamp = json.dumps(self._stamp).encode()[:-1]
        if not all(row.startswith(stamp) for row in rows) or not stamp.startswith(
            torn.strip()[: len(stamp)]
        ):
            raise ForetellError(
                f"{self._path} holds something else, or a job with other prompts or settings; "
                "choose another output"
            )
        self._file.truncate(len(data) - len(torn))
