"""Ollama's store: a model's GGUF file, and what its Modelfile asks of every request."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from foretell.core import checks
from foretell.core.errors import ForetellError, explained

PREFIX = "ollama:"

_LAYER = "application/vnd.ollama.image."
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
    file: Path
    modelfile: Modelfile


def names() -> Iterator[str]:
    """Of the models in the store, each as `find` takes it."""
    for root in _roots():
        for manifest in sorted(root.glob("manifests/*/*/*/*")):
            owner, model, tag = manifest.parts[-3:]
            yield PREFIX + f"{owner}/{model}:{tag}".removeprefix("library/")


def find(name: str) -> Stored:
    name = name.removeprefix(PREFIX)
    model, _, tag = name.partition(":")
    *_, owner, model = ["library", *model.split("/")]
    for root in _roots():
        for host in root.glob("manifests/*"):
            if (manifest := host / owner / model / (tag or "latest")).is_file():
                with explained(f"Ollama's {name} is damaged"):
                    return _read(name, manifest, root / "blobs")
    raise ForetellError(f"Ollama has no model {name} here; `foretell models` lists those it has")


def _roots() -> list[Path]:
    """The second is that of Ollama's Linux service."""
    usual = [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models")]
    return [Path(own)] if (own := os.environ.get("OLLAMA_MODELS")) else usual


def _read(name: str, manifest: Path, blobs: Path) -> Stored:
    layers = {
        each["mediaType"].removeprefix(_LAYER): blobs / Path(each["digest"].replace(":", "-")).name
        for each in json.loads(manifest.read_bytes())["layers"]
    }
    if "adapter" in layers or "model" not in layers:
        raise ForetellError(f"Ollama's {name} is not one GGUF model without an adapter")

    def text(kind: str, absent: str) -> str:
        return layers[kind].read_bytes().decode() if kind in layers else absent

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
    return Stored(layers["model"], modelfile)


def _generation(parameters: Mapping[str, Any]) -> dict[str, Any]:
    settings = {own: parameters[key] for key, own in _RENAMED.items() if key in parameters}
    if parameters.keys() & _USUAL_SAMPLING.keys():
        settings |= {key: parameters.get(key, usual) for key, usual in _USUAL_SAMPLING.items()}
    return settings
