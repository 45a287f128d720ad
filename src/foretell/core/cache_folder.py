"""A folder of files that may be lost at any time. Several processes may share it."""

import hashlib
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import psutil

_UNFINISHED = ".part"  # follows the id of the process that is writing the file
_CHECK_BYTES = 4
_MOST_REMEMBERED = 300_000_000  # bytes; the largest tokenizers take 30 MB


class CachedFile(NamedTuple):
    used: int  # when it last was, in nanoseconds
    size: int
    path: Path


class CacheFolder:
    """Its files lie in subfolders, are the owner's alone, and end with a checksum."""

    def __init__(self, name: str = "prompts") -> None:
        self.path = platformdirs.user_cache_path("foretell") / name

    def files(self) -> list[CachedFile]:
        """The least recently used first."""
        found = []
        for path in self.path.glob("*/*"):
            with suppress(OSError):
                status = path.stat()
                found.append(CachedFile(status.st_mtime_ns, status.st_size, path))
        return sorted(found)

    def make_room(self, wanted: int, limit: int, spared: Collection[Path]) -> int:
        """Returns the bytes that may be written. The folder never takes more than half of what its
        disk would have free without it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        files = self.files()
        used = sum(each.size for each in files)
        room = min(limit, (used + psutil.disk_usage(str(self.path)).free) // 2) - used
        for _, size, path in files:
            if room < wanted and path not in spared:
                self.remove(path)
                room += size
        return room

    def sweep(self) -> None:
        """Removes what processes were writing when they were killed."""
        for path in self.path.glob(f"*/*{_UNFINISHED}"):
            writer = path.stem.rpartition(".")[2]
            if not (writer.isdecimal() and psutil.pid_exists(int(writer))):
                self.remove(path)

    def remove(self, path: Path) -> None:
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # if that was its last

    def write(self, path: Path, head: bytes, body: Any) -> None:
        """It is there whole, or not at all."""
        unfinished = path.with_name(f"{path.name}.{os.getpid()}{_UNFINISHED}")
        path.parent.mkdir(0o700, exist_ok=True)
        try:
            with open(unfinished, "xb", opener=lambda at, how: os.open(at, how, 0o600)) as file:
                file.writelines([head, body, _checksum(path, head, body)])
            unfinished.replace(path)
        except FileExistsError:  # another engine of this process is writing the same
            pass
        except OSError:
            self.remove(unfinished)
            raise

    def read(self, path: Path, head: bytes, body: Any) -> bool:
        """Fills `body`, and says whether the file was as written. One that is not is removed."""
        with suppress(OSError), path.open("rb") as file:
            file.seek(len(head))
            if file.readinto(body) == len(body) and file.read() == _checksum(path, head, body):
                return True
        self.remove(path)
        return False

    def read_head(self, path: Path, size: int) -> bytes:
        """It is not checked."""
        with suppress(OSError), path.open("rb") as file:
            return file.read(size)
        return b""

    def remembered(self, subfolder: str, key: object, compute: Callable[[], bytes]) -> bytes:
        """What `compute` gave for a key of this `repr`, now or earlier. Nothing empty is kept."""
        path = self.path / subfolder / hashlib.sha256(repr(key).encode()).hexdigest()
        with suppress(OSError):
            body = bytearray(max(0, path.stat().st_size - _CHECK_BYTES))
            if self.read(path, b"", body):
                with suppress(OSError):
                    os.utime(path)
                return bytes(body)
        answer = compute()
        with suppress(OSError):
            if answer and self.make_room(len(answer), _MOST_REMEMBERED, ()) >= len(answer):
                self.write(path, b"", answer)
        return answer

    def names(self, subfolder: Path) -> Iterator[str]:
        with suppress(OSError):
            yield from (name for name in os.listdir(subfolder) if not name.endswith(_UNFINISHED))


def file_size(head: int, body: int) -> int:
    return head + body + _CHECK_BYTES


def _checksum(path: Path, head: bytes, body: Any) -> bytes:
    check = zlib.crc32(body, zlib.crc32(path.name.encode() + head))
    return check.to_bytes(_CHECK_BYTES, "little")
