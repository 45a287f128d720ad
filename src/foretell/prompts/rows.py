"""A record of a file into a prompt, whichever of the usual shapes it has."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from foretell.prompts.columns import PROMPT_COLUMNS, Columns, Unreadable, column_key
from foretell.settings.declaration import Place, declared
from foretell.settings.options import Options
from foretell.text.tokenizer import Message, Prompt

_KINDS = {name: setting.kind for name, setting in declared(Options, Place.COLUMN).items()}
_KINDS["max_completion_tokens"] = int
_OWN = {"system", *_KINDS}
# Stored fingerprints of an earlier release cover only these of a row's settings.
_EARLIER_SETTINGS = (
    *("max_tokens", "seed", "top_k", "temperature", "top_p", "min_p"),
    *("stop", "response_format", "tools", "tool_choice"),
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}

Content = str | list[Message]
ToPrompt = Callable[[Content], Prompt]


class ApiRequest(NamedTuple):
    """A row of an OpenAI batch file."""

    url: str
    body: dict[str, Any]

    @property
    def is_chat(self) -> bool:
        return self.url != "/v1/completions"

    @property
    def has_system(self) -> bool:
        match self.body.get("messages", self.body.get("input")):
            case [{"role": "system"}, *_]:
                return True
        return bool(self.body.get("instructions"))

    def with_system(self, system: str) -> "ApiRequest":
        """It goes before any that the body has."""
        if not self.is_chat:
            raise ValueError(f"{self.url} has no system prompt")
        if isinstance(messages := self.body.get("messages"), list):
            added: dict[str, Any] = {"messages": _with_system(messages, system)}
        else:
            own = self.body.get("instructions")
            added = {"instructions": f"{system}\n\n{own}" if own else system}
        return self._replace(body=self.body | added)


@dataclass(frozen=True)
class Row:
    line: int  # or its number, in a JSON array or a Parquet file
    content: Content  # empty if there is an error
    task: str | None = None
    id: object = None
    error: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # its own, as JSON holds them
    kept: Mapping[str, object] = field(default_factory=dict)  # columns to copy to its answer
    request: ApiRequest | None = None
    earlier: "Row | None" = None  # as an earlier release read it, if that differs


def as_prompt(content: Content, *, raw: bool, system: str | None = None) -> Prompt:
    """Text is a user's message unless `raw`. Messages that have a system prompt keep theirs."""
    if isinstance(content, str):
        if raw or not content:
            return content
        content = [{"role": "user", "content": content}]
    if system is None or content[0].get("role") == "system":
        return content
    return _with_system(content, system)


def make_row(line: int, record: object, columns: Columns) -> Row:
    """A record is an object, a text, or Unreadable."""
    if isinstance(record, Unreadable):
        return Row(line, "", id=record.id, error=record.problem)
    if isinstance(record, str):
        record = {"prompt": record, "text": record}
    given = record if isinstance(record, dict) else {}
    fields = {column_key(key): value for key, value in given.items()} | given
    kept = {name: fields.get(column_key(name)) for name in columns.keep}
    if fields.get("custom_id") not in (None, ""):
        kept["custom_id"] = fields["custom_id"]
    task = fields.get("category") or fields.get("task")
    own_id = fields.get("id", fields.get("question_id"))
    row = Row(line, "", str(task) if task else None, own_id, kept=kept)

    # A column that the prompt is made of is data, whatever its name.
    chosen, given_names = columns.chosen, [k for k, v in fields.items() if v not in (None, "")]
    own = {name: fields[name] for name in given_names if name in _OWN and name not in chosen}
    earlier = {name: fields[name] for name in given_names if name in _EARLIER_SETTINGS}
    if "system" in own and _prompt_column(fields, columns) in ("instruction", "conversations"):
        earlier["system"] = own["system"]
    if earlier.keys() != own.keys():
        row = replace(row, earlier=_completed(row, fields, earlier, columns))
    return _completed(row, fields, own, columns)


def _completed(row: Row, fields: dict[str, Any], own: dict[str, Any], columns: Columns) -> Row:
    """With its prompt, and with the system prompt and the settings that are in `own`."""
    system, body = own.get("system"), fields.get("body")
    try:
        if isinstance(body, dict) and not columns.chosen and fields.keys() & {"custom_id", "url"}:
            request = ApiRequest(str(fields.get("url") or "/v1/chat/completions"), body)
            row = replace(row, request=request.with_system(system) if system else request)
            fields = {"prompt": body.get("input"), **body}
        content = _content(fields, columns)
    except ValueError as error:
        return replace(row, error=str(error), settings=_settings(own) if row.request else {})
    if system:
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
        content = _with_system(turns, system)
    return replace(row, content=content, settings=_settings(own))


def _prompt_column(fields: Mapping[str, Any], columns: Columns) -> str | None:
    names = () if columns.template else columns.chosen or PROMPT_COLUMNS
    return next((each for each in names if fields.get(each) is not None), None)


def _content(fields: Mapping[str, Any], columns: Columns) -> Content:
    if columns.template:
        return columns.filled(fields)
    if (name := _prompt_column(fields, columns)) is None:
        names = columns.chosen or PROMPT_COLUMNS
        has = f"; this one has {', '.join(fields)}, and --column chooses one" if fields else ""
        raise ValueError(f"a row must be an object with one of {', '.join(names)}{has}")
    value = fields[name]
    match name, _decoded(value) if name in ("messages", "turns", "conversations") else value:
        case _, [{"from": _}, *_] as turns:
            return _from_sharegpt(turns)
        case "conversations", [dict(), *_] as messages:
            return _up_to_the_answer(messages)
        case _, [dict(), *_] as messages:
            return list(messages)
        case "turns", [str(text), *_] if text:
            return text
        case "instruction", str(text) if text:
            return f"{text}\n\n{fields['input']}" if fields.get("input") else text
        case _, str(text) if text and (columns.prompt or name in ("prompt", "question")):
            return text
    raise ValueError(f"{name} is empty or of the wrong type")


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


def _with_system(messages: list[Any], system: object) -> list[Message]:
    """Data sets often have it both in a column and as the first message."""
    message = {"role": "system", "content": system}
    return messages if messages[:1] == [message] else [message, *messages]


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
    if isinstance(value, str) and not (_KINDS[name] is int and re.search(r"[.,]\d{3}", value)):
        with suppress(ValueError):
            value = int(value) if value.lstrip("-").isdigit() else float(value.replace(",", "."))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        name: _number(name, value) if _KINDS[name] in (int, float) else _decoded(value)
        for name, value in fields.items()
        if name != "system"
    }
    if "max_completion_tokens" in settings:
        settings["max_tokens"] = settings.pop("max_completion_tokens")
    return settings
