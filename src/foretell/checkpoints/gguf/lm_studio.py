"""LM Studio's store, in which each file lies under its owner and repository."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foretell.checkpoints.gguf.file_names import models_among


def models() -> Iterator[Path]:
    """The first file of each."""
    for root in dict.fromkeys(folder.resolve() for folder in _folders()):
        for folder in sorted({path.parent for path in root.rglob("*.gguf")}):
            files = [path.name for path in folder.glob("*.gguf")]
            yield from (folder / file for file in models_among(files) if file in files)


def _folders() -> Iterator[Path]:
    """Users can move its models, and its home too. What it cannot read is no error of ours."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()))
    for home in filter(Path.is_absolute, homes):
        yield home / "models"
        with suppress(OSError, ValueError, LookupError, TypeError):
            moved = Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            yield from filter(Path.is_absolute, [moved])
