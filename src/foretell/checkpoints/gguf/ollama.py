"""Ollama's store: a model's GGUF file, and what its Modelfile asks of every request."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from glob import glob
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from foretell.core import checks
from foretell.core.errors import ForetellError, explained

PREFIX = "ollama:"

_LAYER = "application/vnd.ollama.image."
_FOLDERS = ("manifests-v2", "manifests")  # Ollama 0.40 writes the first, and still reads the second
_PUBLIC_HOSTS = ("ollama.com", "registry.ollama.ai")
_RUNNERS = ("llamacpp", "ggml")  # that take GGUF, the one with llama.cpp's layout first
# A Modelfile that sets one of these was written with Ollama's values of the others.
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
# The other parameters that choose tokens, by their names in a generation config. The rest place a
# model on a machine, or are ones that Ollama ignores too.
_RENAMED = {
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "repetition_penalty",
    "stop": "stop_strings",
    "typical_p": "typical_p",
}


@dataclass(frozen=True)
class Modelfile:
    system: str = ""
    messages: tuple[Mapping[str, Any], ...] = ()  # that open every conversation
    generation: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None


NO_MODELFILE = Modelfile()


class Stored(NamedTuple):
    files: list[Path]
    modelfile: Modelfile = NO_MODELFILE
    draft: Path | None = None  # a head or a model that comes with it
    renderer: str = ""  # Ollama's code that writes its chats
    template: str = ""  # or else its Go template


def names() -> Iterator[str]:
    """Of the models in the store, each as `find` takes it."""
    found = ("{}/{}:{}".format(*path.parts[-3:]) for path in _manifests())
    return (PREFIX + name.removeprefix("library/") for name in sorted(set(found)))


def find(name: str) -> Stored:
    """As in Ollama, a name is [host/][owner/]model[:tag], in any case."""
    name = name.removeprefix(PREFIX)
    *above, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    wanted = [*(above or ["library"]), model, tag or "latest"]
    for manifest in _manifests():
        host, *rest = (part.lower() for part in manifest.parts[-4:])
        hosts = _PUBLIC_HOSTS if host in _PUBLIC_HOSTS else [unquote(host)]
        if wanted in (rest, *([each, *rest] for each in hosts)):
            with explained(f"Ollama's {name} is damaged"):
                return _read(name, manifest, manifest.parents[4] / "blobs")
    raise ForetellError(f"Ollama has no model {name} here; `foretell models` lists those it has")


def _manifests() -> Iterator[Path]:
    """The service's store is often closed to other users, at which `Path.glob` would raise."""
    for root, folder in product(roots(), _FOLDERS):
        found = (root / file for file in glob(f"{folder}/*/*/*/*", root_dir=root))
        paths = filter(os.path.isfile, found)
        yield from sorted(paths, key=lambda path: (path.parts[-4] not in _PUBLIC_HOSTS, path))


def roots() -> list[Path]:
    """The second is that of Ollama's Linux service."""
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    return [Path(own)] if (own := os.environ.get("OLLAMA_MODELS")) else usual


def _read(name: str, path: Path, blobs: Path) -> Stored:
    def blob(entry: Mapping[str, str]) -> Path:
        return blobs / Path(entry["digest"].replace(":", "-")).name

    manifest = json.loads(path.read_bytes())
    # A list has a manifest for each runner, and only those that were pulled are there.
    listed = (m for r in _RUNNERS for m in manifest.get("manifests", ()) if m.get("runner") == r)
    if pulled := next(filter(Path.is_file, map(blob, listed)), None):
        manifest = json.loads(pulled.read_bytes())
    layers: dict[str, list[Path]] = {}
    for each in manifest.get("layers") or ():
        layers.setdefault(each["mediaType"].removeprefix(_LAYER), []).append(blob(each))
    if "adapter" in layers or "model" not in layers:
        raise ForetellError(f"Ollama's {name} is not a GGUF model without an adapter")

    def text(kind: str, absent: str) -> str:
        return layers[kind][-1].read_bytes().decode() if kind in layers else absent

    config = json.loads(blob(manifest["config"]).read_bytes()) if "config" in manifest else {}
    stored = json.loads(text("params", "{}"))
    parameters = {key: value for key, value in stored.items() if value is not None}
    seed, limit = (
        checks.integer(f"{key} of Ollama's {name}", parameters.get(key, -1), -(2**63), 2**63)
        for key in ("seed", "num_predict")
    )
    modelfile = Modelfile(
        system=text("system", ""),
        messages=tuple(map(dict, json.loads(text("messages", "[]")))),
        generation=_generation(parameters),
        seed=None if seed == -1 else seed,
        max_tokens=limit if limit > 0 else None,
    )
    draft = layers["draft"][0] if "draft" in layers else None
    template = text("template", text("prompt", ""))  # its older name
    return Stored(layers["model"], modelfile, draft, str(config.get("renderer") or ""), template)


def _generation(parameters: Mapping[str, Any]) -> dict[str, Any]:
    settings = {own: parameters[key] for key, own in _RENAMED.items() if key in parameters}
    if parameters.keys() & _USUAL_SAMPLING.keys():
        settings |= {key: parameters.get(key, usual) for key, usual in _USUAL_SAMPLING.items()}
    return settings
