"""From a name to a checkpoint, and from a checkpoint to its weights, for any back end."""

import os
from pathlib import Path

from foretell.architectures.description import Description, Part
from foretell.architectures.gguf_heads import GGUF_ARCHITECTURES
from foretell.architectures.gguf_source import GgufSource
from foretell.architectures.source import SafetensorsSource, WeightSource
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf import ollama, places
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.gguf.contents import Contents
from foretell.checkpoints.gguf.head import GgufHead, is_head
from foretell.checkpoints.gguf.ollama import NO_MODELFILE, Modelfile


def find_model(
    name: str | os.PathLike[str], revision: str | None = None
) -> Folder | GgufCheckpoint:
    name = os.fspath(name)
    if name.startswith(ollama.PREFIX) and not os.path.exists(name):
        stored = ollama.find(name)
        return open_gguf(name, [stored.file], stored.modelfile)
    paths = places.locate(name, revision)
    return open_gguf(name, paths) if paths else Folder.find(name, revision)


def open_gguf(name: str, paths: list[Path], modelfile: Modelfile = NO_MODELFILE) -> GgufCheckpoint:
    configs = {each: family.gguf_configs[each] for each, family in GGUF_ARCHITECTURES.items()}
    contents = Contents.read(name, paths)
    return (GgufHead if is_head(contents) else GgufCheckpoint)(contents, configs, modelfile)


def open_source(
    checkpoint: Checkpoint | GgufCheckpoint, description: Description, parts: list[Part]
) -> WeightSource:
    if isinstance(checkpoint, Checkpoint):
        return SafetensorsSource(checkpoint, description, parts)
    return GgufSource(checkpoint, description, parts)
