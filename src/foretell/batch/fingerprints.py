"""What tells one job from another, so that an output is resumed only by the job that began it.

A job begun by an earlier release has the fingerprint of its rows as that release read them, which
was without some of their columns. It goes on under that fingerprint.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from foretell.architectures.loading import find_model
from foretell.checkpoints.folder import Folder
from foretell.prompts.rows import Row
from foretell.settings.options import Options
from foretell.settings.spec import ModelSpec
from foretell.text.templates import read_template

# Keeps a new job apart from an earlier release's, whose rows may have had columns that it skipped.
WHOLE_ROWS = "whole rows"
# Stored fingerprints do not tell these from a setting that was not given.
_UNCOUNTED = {"presence_penalty": 0, "frequency_penalty": 0, "verify": "match"}


def fingerprint(rows: Iterable[object], *settings: object) -> str:
    """The digest of `[rows, *settings]` as JSON, which is never held whole."""
    digest = hashlib.sha256(b"[[")
    for index, row in enumerate(rows):
        digest.update(b", " * bool(index) + json.dumps(row, sort_keys=True).encode())
    digest.update(b"], " + json.dumps(settings, sort_keys=True).encode()[1:])
    return digest.hexdigest()[:16]


def by_content(spec: ModelSpec) -> ModelSpec:
    """With digests in place of the names."""
    adapter = spec.adapter and Folder.find(spec.adapter).digest()
    model = find_model(spec.model, spec.revision).digest()
    return replace(spec, model=model, adapter=adapter, revision=None)


def deciding(spec: ModelSpec, system: str | None, raw: bool, options: Options) -> list[object]:
    """All that decides a job's text besides its rows.

    Sampling settings count only where given, so that a flag added in a later release changes none.
    """
    keys = ["model", "adapter", "weights", "revision", "max_context", *["cache"] * bool(spec.cache)]
    given = {key: value for key, value in options.items() if value != _UNCOUNTED.get(key)}
    model = {key: getattr(spec, key) for key in keys}
    if spec.chat_template:
        model["chat_template"] = read_template(spec.chat_template)
    return [model, system, raw, given]


def prompt_of(row: Row) -> tuple[object, ...]:
    """What format 1 and `distill` take of a row."""
    return row.line, row.content, row.id


def all_of(row: Row) -> tuple[object, ...]:
    """What format 2 takes of a row."""
    return *prompt_of(row), row.settings, row.kept, row.request


def as_earlier(row: Row) -> Row:
    earlier = row.earlier or row
    return replace(earlier, id=None) if earlier.error else earlier
