"""Finding a GGUF model: a file, a folder, a hub repository, or LM Studio's store."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from foretell.checkpoints import hub
from foretell.core.errors import ForetellError, explained

DEFAULT_QUANTIZATION = "Q4_K_M"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def locate(name: str, revision: str | None) -> list[Path] | None:
    """Its files, downloaded if need be. None if `name` is no GGUF model."""
    local = Path(name).expanduser()
    if os.path.isdir(local):
        if not name or ((local / "config.json").exists() and any(local.glob("*.safetensors"))):
            return None
        files = models_among(path.name for path in local.iterdir())
        return _local(local / _choose(name, files, None)) if files else None
    if os.path.isfile(local):
        with explained(f"cannot read {name}"), local.open("rb") as file:
            is_gguf = local.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
        return _local(local) if is_gguf else None
    repository, _, quantization = name.partition(":")
    if not quantization and local.suffix == ".gguf":
        raise ForetellError(f"there is no file {name}")
    if quantization or ("gguf" in name.lower() and not hub.is_cached(name)):
        return _from_hub(repository, quantization or None, revision)
    return None


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each. Vision projectors and importance matrices are left out."""
    found = (
        f for f in files if f.lower().endswith(".gguf") and not re.search("mmproj|imatrix\\.", f)
    )
    return sorted({parts_of(file)[0] for file in found})


def parts_of(file: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (found := _PART.search(file)) or not int(found[2]):
        return [file]
    return [_PART.sub(f"-{n:05}-of-{found[2]}", file) for n in range(1, int(found[2]) + 1)]


def quantization_of(file: str) -> str:
    """Such as Q4_K_M, or the file's own name if it says none."""
    found = re.findall(
        r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|MXFP4)(?![a-z0-9])", file, re.I
    )
    return str(found[-1]).upper() if found else Path(file).name


def lm_studio_models() -> Iterator[Path]:
    """The first file of each."""
    for root in (Path.home() / ".lmstudio/models", Path.home() / ".cache/lm-studio/models"):
        yield from map(Path, models_among(map(str, root.rglob("*.gguf"))))


def _local(path: Path) -> list[Path]:
    paths = [path.with_name(file) for file in parts_of(path.name)]
    if missing := next((each for each in paths if not each.is_file()), None):
        raise ForetellError(f"{path.name} is one of {len(paths)} parts, and {missing} is missing")
    return paths


def _matching(files: list[str], quantization: str | None) -> list[str]:
    wanted = (quantization or DEFAULT_QUANTIZATION).upper()
    found = [file for file in files if wanted in (quantization_of(file), file.upper())]
    return found or [file for file in files if quantization_of(file) == f"UD-{wanted}"]


def _choose(name: str, files: list[str], quantization: str | None) -> str:
    found = files if len(files) == 1 and not quantization else _matching(files, quantization)
    if len(found) == 1:
        return found[0]
    choices = ", ".join(found or sorted(set(map(quantization_of, files)))) or "no GGUF file"
    problem = f"{'several files for' if found else 'no'} {quantization or DEFAULT_QUANTIZATION}"
    raise ForetellError(f"{name} has {problem}; it has {choices}")


def _from_hub(name: str, quantization: str | None, revision: str | None) -> list[Path] | None:
    """A cached copy is used as it is: a newer one would be gigabytes."""
    cached = hub.cached_files(name, "*.gguf", revision)
    for file in (found := _matching(models_among(cached), quantization))[: len(found) == 1]:
        if cached.keys() >= set(parts_of(file)):
            return [cached[part] for part in parts_of(file)]
    listing = hub.list_files(name, revision)
    if not quantization and any(file.endswith(".safetensors") for file in listing):
        return None
    parts = parts_of(_choose(name, models_among(listing), quantization))
    if missing := next((part for part in parts if part not in listing), None):
        raise ForetellError(f"{name} lacks the part {missing}")
    return [hub.fetch(name, part, revision) for part in parts]
