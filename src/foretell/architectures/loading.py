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
from foretell.checkpoints.gguf.ollama_layouts import translate
from foretell.checkpoints.gguf.ollama_templates import template_for
from foretell.checkpoints.gguf.tokens import stored_templates
from foretell.core.errors import explained


def find_model(
    name: str | os.PathLike[str], revision: str | None = None
) -> Folder | GgufCheckpoint:
    name = os.fspath(name)
    if name.startswith(ollama.PREFIX) and not os.path.exists(name):
        stored = ollama.find(name)
        return open_gguf(name, stored.files, stored)
    paths = places.locate(name, revision)
    return open_gguf(name, paths) if paths else Folder.find(name, revision)


def open_gguf(name: str, paths: list[Path], stored: ollama.Stored | None = None) -> GgufCheckpoint:
    configs = {each: family.gguf_configs[each] for each, family in GGUF_ARCHITECTURES.items()}
    contents = Contents.read(name, paths)
    with explained(f"{name} is damaged"):
        is_ollamas = translate(contents) or stored
    if is_ollamas and not stored_templates(contents.metadata):
        ways = (stored.renderer, stored.template) if stored else ("", "")
        if template := template_for(contents, *ways):
            contents.metadata["tokenizer.chat_template"] = template
            contents.template_source = repr(ways)
    return (GgufHead if is_head(contents) else GgufCheckpoint)(contents, configs, stored)


def open_source(
    checkpoint: Checkpoint | GgufCheckpoint, description: Description, parts: list[Part]
) -> WeightSource:
    if isinstance(checkpoint, Checkpoint):
        return SafetensorsSource(checkpoint, description, parts)
    return GgufSource(checkpoint, description, parts)
