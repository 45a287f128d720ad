"""The record, beside a distilled adapter, of the draft that it belongs on."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained

FILE = "foretell_draft.json"
FORMAT = 1


@dataclass(frozen=True)
class DraftRecord:
    base: str  # a hub id, a folder's absolute path, or "self"
    target: str
    exit_layer: int | None
    skip_layers: list[int]
    weights: str | None
    job: str  # the fingerprint of the prompts and settings that made it
    held_out: dict[str, Any]  # the grades before and after

    @staticmethod
    def read(folder: Folder) -> "DraftRecord | None":
        if not folder.holds(FILE):
            return None
        stored = folder.read_json(FILE)
        if (format := stored.pop("format", None)) != FORMAT:
            raise ForetellError(
                f"{FILE} of {folder.name} has format {format}, and this release reads {FORMAT}"
            )
        with explained(f"{FILE} of {folder.name} is damaged"):
            return DraftRecord(**stored)

    def as_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"
