"""A record of a file into a prompt, whichever of the usual shapes it has."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from foretell.prompts.tables import column_key
from foretell.text.tokenizer import Message, Prompt

PROMPT_COLUMNS = ("messages", "prompt", "question", "turns", "conversations", "instruction")
_COUNTS = ("max_tokens", "seed", "top_k")
_NUMBERS = (*_COUNTS, "temperature", "top_p", "min_p")
_STRUCTURES = ("stop", "response_format", "tools", "tool_choice")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")

Content = str | list[Message]
ToPrompt = Callable[[Content], Prompt]


@dataclass(frozen=True)
class Row:
    line: int  # or its number, in a JSON array or a Parquet file
    content: Content  # empty if there is an error
    task: str | None = None
    id: object = None
    error: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # its own, for `generate`
    kept: Mapping[str, object] = field(default_factory=dict)  # columns to copy to its answer
    request: tuple[str, dict[str, Any]] | None = None  # in an OpenAI batch file: its URL and body


@dataclass(frozen=True)
class Columns:
    """Which of a file's columns the user asked for. Their case does not matter."""

    prompt: str | None = None
    template: str | None = None
    keep: tuple[str, ...] = ()

    @property
    def chosen(self) -> list[str]:
        """Those that make the prompt."""
        names = filter(None, _PLACEHOLDER.findall(self.template or ""))
        return [column_key(name) for name in ([self.prompt] if self.prompt else names)]


def as_prompt(content: Content, *, raw: bool, system: str | None = None) -> Prompt:
    """Text is a user's message unless `raw`. Messages that have a system prompt keep theirs."""
    if isinstance(content, str):
        if raw or not content:
            return content
        content = [{"role": "user", "content": content}]
    if system is None or content[0].get("role") == "system":
        return content
    return [{"role": "system", "content": system}, *content]


def make_row(line: int, record: object, columns: Columns) -> Row:
    """A record is an object, a text, or the ValueError that it could not be read for."""
    if isinstance(record, ValueError):
        return Row(line, "", error=str(record))
    if isinstance(record, str):
        record = {"prompt": record, "text": record}
    given = record if isinstance(record, dict) else {}
    fields = {column_key(key): value for key, value in given.items()} | given
    kept = {name: fields.get(column_key(name)) for name in columns.keep}
    if fields.get("custom_id") not in (None, ""):
        kept["custom_id"] = fields["custom_id"]
    body, request = fields.get("body"), None
    if isinstance(body, dict) and not columns.chosen and fields.keys() & {"custom_id", "url"}:
        request = (str(fields.get("url") or "/v1/chat/completions"), body)
    try:
        content = _content(
            {"prompt": body.get("input"), **body} if request and body else fields, columns
        )
    except ValueError as error:
        return Row(line, "", error=str(error), kept=kept, request=request)
    task, own_id = (
        fields.get("category") or fields.get("task"),
        fields.get("id", fields.get("question_id")),
    )
    return Row(
        line, content, str(task) if task else None, own_id, None, _settings(fields), kept, request
    )


def _content(fields: Mapping[str, Any], columns: Columns) -> Content:
    if columns.template:
        return _filled(columns.template, fields)
    names = columns.chosen or PROMPT_COLUMNS
    name = next((each for each in names if fields.get(each) is not None), None)
    if name is None:
        has = f"; this one has {', '.join(fields)}, and --column chooses one" if fields else ""
        raise ValueError(f"a row must be an object with one of {', '.join(names)}{has}")
    value = fields[name]
    match name, _decoded(value) if name in ("messages", "turns", "conversations") else value:
        case _, [{"from": _}, *_] as turns:
            return _with_system(_from_sharegpt(turns), fields)
        case "conversations", [dict(), *_] as messages:
            return _with_system(_up_to_the_answer(messages), fields)
        case _, [dict(), *_] as messages:
            return list(messages)
        case "turns", [str(text), *_] if text:
            return text
        case "instruction", str(text) if text:
            text = f"{text}\n\n{fields['input']}" if fields.get("input") else text
            return (
                _with_system([{"role": "user", "content": text}], fields)
                if fields.get("system")
                else text
            )
        case _, str(text) if text and (columns.prompt or name in ("prompt", "question")):
            return text
    raise ValueError(f"{name} is empty or of the wrong type")


def _filled(template: str, fields: Mapping[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        if column_key(match[1]) not in fields:
            raise ValueError(f"--template names {match[1]}, and this row has {', '.join(fields)}")
        own = fields[column_key(match[1])]
        is_structure = isinstance(own, list | dict)
        return (
            json.dumps(own, ensure_ascii=False, default=str)
            if is_structure
            else str("" if own is None else own)
        )

    return _PLACEHOLDER.sub(value, template)


def _from_sharegpt(turns: list[Any]) -> list[Message]:
    if not all(isinstance(turn, dict) and isinstance(turn.get("from"), str) for turn in turns):
        raise ValueError("each turn of a conversation needs `from` and `value`")
    messages = [
        {"role": _ROLES.get(t["from"], t["from"]), "content": t.get("value")} for t in turns
    ]
    return _up_to_the_answer(messages)


def _up_to_the_answer(messages: list[Any]) -> list[Message]:
    """A data set's own last answer is left out, for the model to give."""
    while messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant":
        messages = messages[:-1]
    if not messages:
        raise ValueError("the conversation has nothing to answer")
    return messages


def _with_system(messages: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    if not fields.get("system") or messages[0].get("role") == "system":
        return messages
    return [{"role": "system", "content": fields["system"]}, *messages]


def _decoded(value: object) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _number(name: str, value: object) -> object:
    """Spreadsheets write 0,7 in many languages, and pandas writes 16.0 beside empty cells.

    A count such as 1.000 may mean a thousand, so it stays text, and is refused.
    """
    if isinstance(value, str) and not (name in _COUNTS and re.search(r"[.,]\d{3}", value)):
        with suppress(ValueError):
            value = int(value) if value.lstrip("-").isdigit() else float(value.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = (name for name in (*_NUMBERS, *_STRUCTURES) if fields.get(name) not in (None, ""))
    return {
        name: _number(name, fields[name]) if name in _NUMBERS else _decoded(fields[name])
        for name in given
    }
