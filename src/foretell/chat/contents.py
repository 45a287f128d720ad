"""A message's content as text, from the parts that the APIs have for it."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

from foretell.chat.literals import as_json
from foretell.core import checks
from foretell.core.errors import ForetellError, explained

_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_UNREADABLE = {
    **dict.fromkeys(("image", "image_url", "input_image"), "a picture"),
    **dict.fromkeys(("audio", "input_audio"), "a sound"),
    **dict.fromkeys(("document", "file", "input_file"), "a document"),
}


def joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def text_of(content: object, *, from_tool: bool = False) -> str:
    """Of a string, null, a list of parts, or a tool's result of any JSON type.

    What a tool returned stays in the history, so refusing it would refuse every later turn too. The
    model gets a note in its place. What a user attached is refused, since it can be left out.
    """
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple) and all(map(_is_part, content)):
        return joined(_text_of_part(part, from_tool) for part in content)
    with explained("a message's content is neither text nor JSON"):
        return as_json(content)


def _is_part(part: object) -> bool:
    return isinstance(part, Mapping) and "type" in part


def _text_of_part(part: Mapping[str, Any], from_tool: bool) -> str:
    kind = part["type"]
    if kind in (*_TEXTS, "refusal"):
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise checks.refusal("the text of a part of the content", "a string", text)
        return text
    if kind == "tool_reference":
        return f"The tool {part.get('tool_name')} can be called now."
    if (text := _document(part, from_tool)) is not None:
        return text
    if from_tool and isinstance(kind, str) and kind in _UNREADABLE:
        return f"[The tool returned {_UNREADABLE[kind]} here, which this model cannot read.]"
    raise checks.refusal("each part of a message's content", "text, or a document of text", kind)


def _document(part: Mapping[str, Any], from_tool: bool) -> str | None:
    """None unless it is one, and holds text."""
    match part:
        case {"type": "search_result", "content": content}:
            facts = {"Title": part.get("title"), "Source": part.get("source")}
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            facts = {"Title": part.get("title"), "Context": part.get("context")}
        case {"type": "file", "file": {"file_data": str(data)} as file} | (
            {"type": "input_file", "file_data": str(data)} as file
        ) if data.startswith("data:text/"):
            with explained("a file is not UTF-8 in base64"):
                content = base64.b64decode(data.split(";base64,")[1]).decode("utf-8-sig")
            facts = {"File": file.get("filename")}
        case _:
            return None
    match part.get("citations"):
        case {"enabled": True}:
            raise ForetellError("citations are not implemented, so they cannot be enabled")
    heading = "\n".join(f"{name}: {value}" for name, value in facts.items() if value)
    return joined([heading, text_of(content, from_tool=from_tool)])
