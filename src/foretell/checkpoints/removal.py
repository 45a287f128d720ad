"""Deleting one model from the hub's cache, where a repository may hold several."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foretell.checkpoints import hub
from foretell.core.errors import ForetellError, explained

_SMALL_BYTES = 64 << 20  # configs and tokenizers, which go with a repository's last weights
_WEIGHTS = (".gguf", ".safetensors", ".bin", ".onnx", ".pt", ".pth")


@dataclass(frozen=True)
class Removal:
    paths: Sequence[Path]  # links, and the files that no other link leads to
    bytes: int
    repository: Path | None  # if nothing of it is to stay

    @staticmethod
    def of(name: str, weights: Sequence[Path]) -> "Removal":
        """Every revision of those weights goes."""
        repositories = hub.cached_repositories()
        owner = next((r for r in repositories if r.repo_path in weights[0].parents), None)
        if not owner:
            raise ForetellError(f"{name} belongs to Ollama or LM Studio, so delete it there")
        snapshots = owner.repo_path / "snapshots"
        wanted = {path.relative_to(snapshots).parts[1:] for path in weights}
        own = {file for revision in owner.revisions for file in revision.files}
        going = {f for f in own if f.file_path.relative_to(snapshots).parts[1:] in wanted}
        others = (
            f.file_name.endswith(_WEIGHTS) or f.size_on_disk > _SMALL_BYTES for f in own - going
        )
        is_last = not any(others)
        going = own if is_last else going
        every = (f for each in repositories for revision in each.revisions for f in revision.files)
        needed = {file.blob_path for file in every if file not in going}
        blobs = {
            file.blob_path: file.size_on_disk for file in going if file.blob_path not in needed
        }
        paths = [*(file.file_path for file in going), *blobs]
        return Removal(paths, sum(blobs.values()), owner.repo_path if is_last else None)

    def carry_out(self) -> None:
        with explained("cannot delete it"):
            for path in self.paths:
                path.unlink(missing_ok=True)
            if self.repository:
                shutil.rmtree(self.repository)
