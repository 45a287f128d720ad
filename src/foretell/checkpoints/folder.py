"""A hub id or a local folder, as files on disk."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretell.checkpoints import hub
from foretell.core.errors import ForetellError, explained

_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".bin": "pickled PyTorch",
    ".pt": "pickled PyTorch",
    ".pth": "pickled PyTorch",
    ".onnx": "ONNX",
}
_CONTENT = (
    *("*.safetensors", "*.index.json", "*config.json", "*token*.json", "*.model"),
    *("tekken.json", "vocab.*", "merges.txt", "chat_template.*", "additional_chat_templates/*"),
)


def digest_of(paths: Iterable[Path], *, named: bool = True) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with explained(f"cannot read {path}"), path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
            digest.update(os.fsencode(path.name) * named + content)
    return digest.hexdigest()


@dataclass(frozen=True)
class Folder:
    """Configs and tokenizers are at `path`. Weights are fetched only when asked for."""

    name: str
    path: Path
    commit: str | None  # of a hub repository; None for a local folder

    @staticmethod
    def find(name: str | os.PathLike[str], revision: str | None = None) -> "Folder":
        local = Path(name).expanduser()
        if os.path.isdir(local) and os.fspath(name):
            return Folder(os.fspath(name), local, None)
        if os.path.isfile(local):
            kind = _OTHER_FORMATS.get(local.suffix, "single")
            raise ForetellError(f"{name} is a {kind} file; give a folder with safetensors weights")
        path = hub.snapshot(os.fspath(name), revision)
        return Folder(os.fspath(name), path, path.name)

    def holds(self, file: str) -> bool:
        return (self.path / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        if not self.holds(file):
            raise self._missing(file)
        with explained(f"{file} of {self.name} is damaged"):
            return {**json.loads((self.path / file).read_bytes())}

    def fetch(self, file: str) -> Path:
        if Path(file).name != file:
            raise ForetellError(f"{self.name} refers to a file outside its folder: {file}")
        if self.commit and not self.holds(file):
            hub.download(self.name, file, self.commit)
        if not self.holds(file):
            raise self._missing(file)
        return self.path / file

    def digest(self) -> str:
        """It changes with any file that could change a model's text. A hub's is its commit."""
        files = (path for pattern in _CONTENT for path in self.path.glob(pattern))
        return self.commit or digest_of(sorted(files))

    def _missing(self, file: str) -> ForetellError:
        suffixes = {Path(name).suffix for name in self._listing()}
        found = sorted({kind for suffix, kind in _OTHER_FORMATS.items() if suffix in suffixes})
        if found and ".safetensors" not in suffixes:
            if "GGUF" in found and file != "adapter_config.json":
                return ForetellError(
                    f"{self.name} holds GGUF files; name one, as in {self.name}:Q4_K_M"
                )
            kinds = " and ".join(found)
            return ForetellError(f"{self.name} holds {kinds} weights; only safetensors are loaded")
        return ForetellError(f"{self.name} has no {file}")

    def _listing(self) -> Iterable[str]:
        if self.commit:
            with suppress(ForetellError):  # it only improves a message
                return hub.list_files(self.name, self.commit)
        return os.listdir(self.path) if self.path.is_dir() else []
