"""JSON in small pieces, so that a huge reply neither blocks the event loop nor fills memory.

An iterator in a value stands for a list that is built only as it is sent. All the output is ASCII,
so that a lone surrogate that a client sent can be quoted back to it.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

Json = dict[str, Any]

_CHUNK_CHARACTERS = 1 << 14  # about two milliseconds of work
_JSON = "application/json"


def fragments(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from fragments(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from fragments(item) if isinstance(value, list) else [json.dumps(item)]
        yield "]"
    else:
        yield json.dumps(value)


def _next_chunk(texts: Iterator[str]) -> str:
    chunk = ""
    while len(chunk) < _CHUNK_CHARACTERS and (text := next(texts, None)) is not None:
        chunk += text
    return chunk


async def chunks(*parts: Iterable[str]) -> AsyncIterator[str]:
    texts = (text for part in parts for text in part)
    while chunk := _next_chunk(texts):
        yield chunk
        await asyncio.sleep(0)


def json_response(body: object, status: int = 200) -> Response:
    texts = fragments(body)
    if len(first := _next_chunk(texts)) < _CHUNK_CHARACTERS:
        return Response(first, status, media_type=_JSON)
    return StreamingResponse(chunks([first], texts), status, media_type=_JSON)
