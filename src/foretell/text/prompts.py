"""Files of prompts: JSON Lines, or plain text with a prompt on each line."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foretell.core.errors import ForetellError, explained
from foretell.text.tokenizer import Message, Prompt

_FIELDS = ("messages", "prompt", "question", "turns")

Framer = Callable[[str | list[Message]], Prompt]  # from a row's content


@dataclass(frozen=True)
class Row:
    line: int
    content: str | list[Message]  # empty if there is an error
    task: str | None = None
    id: object = None
    error: str | None = None


def read_text(path: Path) -> str:
    with explained(f"cannot read {path} as UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ForetellError(f"cannot read {path} as UTF-8 text: it holds NUL bytes, as UTF-16 does")
    return text


def read_rows(path: Path) -> Iterator[Row]:
    """A bad row comes with its `error`, and the others follow."""
    stripped = (line.lstrip("\ufeff").strip() for line in read_text(path).split("\n"))
    lines = {number: line for number, line in enumerate(stripped, 1) if line}
    if not lines:
        raise ForetellError(f"{path} holds no prompts")
    first = next(iter(lines.values()))
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or first.startswith('{"')
    for number, line in lines.items():
        try:
            yield _parse(number, json.loads(line)) if is_json else Row(number, line)
        except json.JSONDecodeError as error:
            yield Row(number, "", error=f"not one JSON object ({error.msg}, column {error.colno})")
        except (ValueError, RecursionError) as error:
            yield Row(number, "", error=str(error))


def as_prompt(content: str | list[Message], *, raw: bool, system: str | None = None) -> Prompt:
    """Text is a user's message unless `raw`. Messages that have a system prompt keep theirs."""
    if isinstance(content, str):
        if raw or not content:
            return content
        content = [{"role": "user", "content": content}]
    if system is None or content[0].get("role") == "system":
        return content
    return [{"role": "system", "content": system}, *content]


def _parse(number: int, row: Any) -> Row:
    field = next((f for f in _FIELDS if isinstance(row, dict) and row.get(f) is not None), None)
    match field, field and row[field]:
        case "messages" | "prompt", [dict(), *_] as messages:
            content = messages
        case ("prompt" | "question", str(content)) | ("turns", [str(content), *_]) if content:
            pass
        case None, _:
            raise ValueError("a row must be an object with one of " + ", ".join(_FIELDS))
        case _:
            raise ValueError(f"{field} is empty or of the wrong type")
    task = row.get("category") or row.get("task")
    return Row(number, content, task and str(task), row.get("id", row.get("question_id")))
