"""LM Studio's store, in which each file lies under its owner and repository."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from foretell.checkpoints.gguf.file_names import models_among

_DEEPEST = 3  # folders: the owner, the repository, and one for a quantization


def models() -> Iterator[Path]:
    """The first file of each. `glob` passes over what it cannot read, unlike `Path.glob`."""
    for root in dict.fromkeys(map(os.path.realpath, folders())):
        patterns = ("*/" * depth + "*.gguf" for depth in range(_DEEPEST + 1))
        paths = sorted(Path(root, file) for each in patterns for file in glob(each, root_dir=root))
        for folder in dict.fromkeys(path.parent for path in paths):
            files = [path.name for path in paths if path.parent == folder]
            yield from (folder / file for file in models_among(files) if file in files)


def folders() -> Iterator[Path]:
    """Users can move its models, and its home too."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()))
    for home in filter(Path.is_absolute, homes):
        yield home / "models"
        with suppress(OSError, ValueError, LookupError, TypeError):
            moved = Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            yield from filter(Path.is_absolute, [moved])
