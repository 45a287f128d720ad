"""Finding a GGUF model, and the draft heads beside it: in a folder, or in a hub repository."""

import os
from collections.abc import Sequence
from glob import glob
from pathlib import Path

from foretell.checkpoints import hub
from foretell.checkpoints.gguf import file_names, ollama
from foretell.checkpoints.gguf.file_names import HEAD_KINDS, choose, matching, parts_of
from foretell.core.errors import ForetellError, explained


def locate(name: str, revision: str | None) -> list[Path] | None:
    """Its files, downloaded if need be. None if `name` is no GGUF model."""
    local = Path(name).expanduser()
    if os.path.isdir(local):
        if not name or ((local / "config.json").exists() and any(local.glob("*.safetensors"))):
            return None
        files = os.listdir(local)
        is_gguf = bool(file_names.models_among(files))
        return _local(local / choose(name, files, None)) if is_gguf else None
    if os.path.isfile(local):
        with explained(f"cannot read {name}"), local.open("rb") as file:
            is_gguf = local.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
        return _local(local) if is_gguf else None
    if not _has_tag(name) and local.suffix == ".gguf":
        raise ForetellError(f"there is no file {name}")
    return (cached(name, revision) or _download(name, revision)) if is_on_hub(name) else None


def is_on_hub(name: str) -> bool:
    """Whether it looks like `owner/repository:Q4_K_M`, or like `owner/name-GGUF`."""
    local = Path(name).expanduser()
    if os.path.exists(local) or name.startswith(ollama.PREFIX):
        return False
    is_repository = "gguf" in name.lower() and local.suffix != ".gguf"
    return _has_tag(name) or (is_repository and not hub.is_cached(name))


def _has_tag(name: str) -> bool:
    return ":" in os.path.splitdrive(name)[1]


def cached_models(repository: str, revision: str | None = None) -> dict[str, list[Path]]:
    """By their first files' names. A model's parts are of one commit: the latest with them all."""
    found: dict[str, list[Path]] = {}
    for files in hub.cached_files(repository, "*.gguf", revision):
        for file in files.keys() & {parts_of(file)[0] for file in files}:
            if file not in found or not _is_whole(found[file]):
                found[file] = _parts(files[file])
    return found


def cached(name: str, revision: str | None = None) -> list[Path] | None:
    """A cached copy is used as it is: a newer one would be gigabytes."""
    repository, _, wanted = name.partition(":")
    models = cached_models(repository, revision)
    if len(found := matching(models, wanted)) != 1:
        return None
    paths, best = models[found[0]], (wanted or file_names.DEFAULTS[0]).upper()
    if best not in (file_names.quantization_of(found[0]), found[0].upper()):
        # The repository may hold a file that fits the name better than any that was downloaded.
        found = matching({*hub.files_around(paths[0]), *models}, wanted)
    paths = models.get(found[0], []) if len(found) == 1 else []
    return paths if paths and _is_whole(paths) else None


def chosen_file(name: str, files: Sequence[str]) -> str | None:
    """None if a repository with these files is to be read from its safetensors."""
    repository, _, wanted = name.partition(":")
    if not wanted and any(file.endswith(".safetensors") for file in files):
        return None
    return choose(repository, files, wanted)


def heads_beside(name: str, model: Path, kinds: Sequence[str]) -> list[str]:
    """One of each kind that there is, as `draft=` takes it. `model` is the first file of `name`."""
    if is_on_hub(name):
        repository = name.partition(":")[0]
        here = {file: paths[0].stat().st_size for file, paths in cached_models(repository).items()}
        sizes, prefix = here | hub.files_around(model), f"{repository}:"
        own = next((file for file in sizes if Path(file).name == model.name), model.name)
    else:
        here = sizes = {str(path): path.stat().st_size for path in _files_near(model)}
        own, prefix = str(model), ""
    found = (file_names.heads_for(own, sizes, kind) for kind in kinds)
    return [prefix + min(heads, key=lambda file: file not in here) for heads in found if heads]


def _files_near(model: Path) -> list[Path]:
    """A repository may keep each quantization in a folder of its own, and its heads in `MTP`."""
    is_nested = model.parent.name.upper() == file_names.quantization_of(model.name)
    root = model.parent.parent if is_nested else model.parent
    named = (root / each for kind in HEAD_KINDS for each in (kind, kind.upper()))
    folders = {model.parent, root, *named}
    found = (folder / file for folder in folders for file in glob("*.gguf", root_dir=folder))
    return list(filter(os.path.isfile, found))


def _parts(path: Path) -> list[Path]:
    return [path.with_name(file) for file in parts_of(path.name)]


def _is_whole(paths: Sequence[Path]) -> bool:
    return all(path.is_file() for path in paths)


def _local(path: Path) -> list[Path]:
    paths = _parts(path)
    if missing := next((each for each in paths if not each.is_file()), None):
        raise ForetellError(f"{path.name} is one of {len(paths)} parts, and {missing} is missing")
    return paths


def _download(name: str, revision: str | None) -> list[Path] | None:
    repository = name.partition(":")[0]
    files = list(hub.list_files(repository, revision))
    if not (first := chosen_file(name, files)):
        return None
    if missing := next((part for part in parts_of(first) if part not in files), None):
        raise ForetellError(f"{repository} lacks the part {missing}")
    return [hub.fetch(repository, part, revision) for part in parts_of(first)]
