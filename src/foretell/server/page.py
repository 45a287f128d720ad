"""The page at `/`: its files, and the route that turns a model's Markdown into harmless HTML."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Annotated

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field, ValidationError

from foretell.server.encoding import Json, json_response
from foretell.server.errors import error_response

MARKDOWN = "/markdown"
# They hold nothing of the server's, so they need no key.
FILES = {
    "/": ("index.html", "text/html"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{n}.js": (f"{n}.js", "text/javascript") for n in ("api", "chats", "main", "turns")},
}
_ALLOWED = ("script-src", "style-src", "img-src", "connect-src")
_FORBIDDEN = ("default-src", "base-uri", "form-action", "frame-ancestors")
_POLICY = [*(f"{each} 'self'" for each in _ALLOWED), *(f"{each} 'none'" for each in _FORBIDDEN)]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_MOST_CHARACTERS = 200_000


class MarkdownBody(BaseModel):
    text: Annotated[str, Field(max_length=_MOST_CHARACTERS)]


def add_page(app: FastAPI) -> None:
    for path, (name, kind) in FILES.items():
        app.get(path, include_in_schema=False)(_file(name, kind))
    app.post(MARKDOWN, include_in_schema=False)(_markdown)


def _file(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    async def send() -> Response:
        content = files("foretell.server").joinpath("static", name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=kind)

    return send


async def _markdown(request: Request) -> Response:
    try:
        body = MarkdownBody.model_validate_json(await request.body())
    except ValidationError as error:
        return error_response(error, MARKDOWN)
    return json_response(await asyncio.to_thread(_rendered, body.text))


def _rendered(text: str) -> Json:
    """As an answer streams, the page keeps what is `finished` and sends only the `rest` again."""
    import nh3

    from foretell.text.markdown import PARSER, parse, split_last_block

    def html(part: str) -> str:
        unsafe = PARSER.renderer.render(parse(part), PARSER.options, {})
        return nh3.clean(unsafe, tags=nh3.ALLOWED_TAGS - {"img"}, url_schemes={"http", "https"})

    finished, rest = split_last_block(text)
    return {"finished": html(finished), "unfinished": html(rest), "rest": rest}
