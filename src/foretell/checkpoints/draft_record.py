"""The record, beside a distilled adapter, of the draft that it belongs on."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained

FILE = "foretell_draft.json"
FORMATS = (1, 2)  # the second adds `pard_token`, and is written only with one


@dataclass(frozen=True)
class DraftRecord:
    base: str  # a hub id, a folder's absolute path, or "self"
    target: str
    exit_layer: int | None
    skip_layers: list[int]
    weights: str | None
    job: str  # the fingerprint of the prompts and settings that made it
    held_out: dict[str, Any]  # the grades before and after
    pard_token: int | None = None  # the mask token, if it was tuned to draft in blocks

    @staticmethod
    def read(folder: Folder) -> "DraftRecord | None":
        if not folder.holds(FILE):
            return None
        stored = folder.read_json(FILE)
        if (format := stored.pop("format", None)) not in FORMATS:
            raise ForetellError(
                f"{FILE} of {folder.name} has format {format}, "
                f"and this release reads up to {FORMATS[-1]}"
            )
        with explained(f"{FILE} of {folder.name} is damaged"):
            return DraftRecord(**stored)

    def as_json(self) -> str:
        fields = {"format": 2, **asdict(self)}
        if self.pard_token is None:
            fields["format"] = 1
            del fields["pard_token"]
        return json.dumps(fields, indent=2) + "\n"
