"""What tells one job from another, so that an output is resumed only by the job that began it.

A job begun by an earlier release has the fingerprint of its rows as that release read them, which
was without some of their columns. It goes on under that fingerprint.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace

from foretell.prompts.rows import Row

# Keeps a new job apart from an earlier release's, whose rows may have had columns that it skipped.
WHOLE_ROWS = "whole rows"


def fingerprint(rows: Iterable[object], *settings: object) -> str:
    """The digest of `[rows, *settings]` as JSON, which is never held whole."""
    digest = hashlib.sha256(b"[[")
    for index, row in enumerate(rows):
        digest.update(b", " * bool(index) + json.dumps(row, sort_keys=True).encode())
    digest.update(b"], " + json.dumps(settings, sort_keys=True).encode()[1:])
    return digest.hexdigest()[:16]


def prompt_of(row: Row) -> tuple[object, ...]:
    """What format 1 and `distill` take of a row."""
    return row.line, row.content, row.id


def all_of(row: Row) -> tuple[object, ...]:
    """What format 2 takes of a row."""
    return *prompt_of(row), row.settings, row.kept, row.request


def as_earlier(row: Row) -> Row:
    earlier = row.earlier or row
    return replace(earlier, id=None) if earlier.error else earlier
