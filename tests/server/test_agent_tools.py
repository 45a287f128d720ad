"""What agents send besides functions and text, through the official clients."""

import base64
import json
import threading
from contextlib import closing

import anthropic
import openai
import pytest
from openai.types.responses import Response
from server.test_guards import fetch, send

from foretell.engine.round import Loop
from foretell.server.replies import Reply

import actors
from actors import tool

ASK = [{"role": "user", "content": "Go."}]
PATCH = {
    "type": "grammar",
    "syntax": "lark",
    "definition": 'start: "add " /\\w+/ LF\n%import common.LF',
}
EDIT = {"type": "custom", "name": "edit", "description": "Edits.", "format": PATCH}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def agent(start, target):
    def begin(says="Done."):
        server = start(loaded=actors.loaded(target, says))
        server.prompt = lambda: server.model.tokenizer.decode(server.model.prompts[-1])
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="a", max_retries=0)
        return server

    return begin


def respond(server, stream, **options):
    if not stream:
        return Response.model_validate(
            server.client.responses.create(model="tiny", **options).to_dict()
        )
    with server.client.responses.stream(model="tiny", **options) as events:
        return events.get_final_response()


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_free_text(agent, stream):
    server = agent(
        lambda prompt: "Done." if "Saved" in prompt else calling("edit", input="add é\n")
    )
    tools = [{"type": "namespace", "name": "files", "description": "Files.", "tools": [EDIT]}]
    (call,) = respond(server, stream, input=ASK, tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "edit",
        "add é\n",
    )
    assert "common.LF" in server.prompt()
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Saved"}
    assert respond(server, stream, input=[*ASK, call, output], tools=tools).output_text == "Done."
    assert '{"input": "add é\\n"}' in server.prompt()


@pytest.mark.parametrize(
    "arguments", [{"input": "drop it"}, {"input": "add a"}, {"text": "add a\n"}]
)
def test_a_custom_call_that_breaks_its_format_is_no_answer(agent, arguments):
    with pytest.raises(openai.UnprocessableEntityError, match="'edit'"):
        respond(agent(calling("edit", **arguments)), False, input=ASK, tools=[EDIT])


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_that_the_clients_search_found_can_be_called(agent, stream):
    server = agent(
        lambda p: calling("tides") if "can be called" in p else calling("tool_search", q="sea")
    )
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    (call,) = respond(server, stream, input=ASK, tools=[search]).output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"q": "sea"},
    )
    found = [{"type": "namespace", "name": "sea", "tools": [{"type": "function", "name": "tides"}]}]
    output = {"type": "tool_search_output", "call_id": call.call_id, "tools": found}
    (call,) = respond(server, stream, input=[*ASK, call, output], tools=[search]).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sea", "tides")


def with_result(*blocks):
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
    return [*ASK, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def test_anthropics_documents_references_and_pictures_reach_the_model_as_text(agent):
    server, text = agent(), [{"type": "text", "text": "High at noon."}]
    blocks = [
        {"type": "search_result", "title": "Tides", "source": "almanac", "content": text},
        {"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
        },
        {"type": "tool_reference", "tool_name": "tide"},
        PICTURE,
    ]
    deferred = {"name": "tide", "input_schema": {"type": "object"}, "defer_loading": True}
    tools = [
        {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
        deferred,
    ]
    create = server.anthropic.messages.create
    create(model="tiny", max_tokens=9, messages=with_result(*blocks), tools=tools)
    for part in (
        "almanac\n\nHigh at noon.",
        "Log\n\nCalm.",
        "a document here",
        "tool tide can",
        "a picture",
    ):
        assert part in server.prompt()
    create(model="tiny", max_tokens=9, messages=[{"role": "user", "content": blocks[:2]}])
    assert "Calm." in server.prompt()
    for block, named in (
        (PICTURE, "image"),
        (blocks[2], "document"),
        (blocks[0] | {"citations": {"enabled": True}}, "citations"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=named):
            create(model="tiny", max_tokens=9, messages=[{"role": "user", "content": [block]}])


def test_openais_files_of_text_and_pictures_from_tools(agent):
    server = agent()
    data = "data:text/plain;base64," + base64.b64encode("\ufeffCóbh".encode()).decode()
    items = [
        {
            "role": "user",
            "content": [{"type": "input_file", "filename": "a.txt", "file_data": data}],
        },
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
    ]
    respond(server, False, input=items, tools=[{"type": "function", **tool("look")["function"]}])
    assert "File: a.txt\n\nCóbh" in server.prompt()
    assert "a picture" in server.prompt()


@pytest.mark.parametrize(
    ("route", "body", "ping"),
    [
        ("responses", {"input": "a"}, "event: response.in_progress"),
        ("messages", {"messages": ASK, "max_tokens": 9}, "event: ping"),
        ("chat/completions", {"messages": ASK}, ": waiting"),
    ],
)
def test_a_silent_stream_gets_events_that_its_client_counts(agent, route, body, ping, monkeypatch):
    server, seen = agent(), 0
    monkeypatch.setattr(Reply, "patience", 0.01)
    gate, run = threading.Event(), Loop.run_round
    monkeypatch.setattr(Loop, "run_round", lambda *given: (gate.wait(30), run(*given)))
    with closing(send(server.url, body | {"stream": True}, f"/v1/{route}")) as connection:
        for line in connection.getresponse():
            seen += line.decode().startswith(ping)
            if seen == 3:
                gate.set()
    assert seen >= 3


def test_a_full_context_is_reported_in_the_form_that_each_client_compacts_on(agent):
    server, long = agent(), [{"role": "user", "content": "a" * 5000}]
    *_, last = server.client.responses.create(model="tiny", input=long, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        server.anthropic.messages.create(model="tiny", max_tokens=9, messages=long, stream=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4000 tokens"):
        server.client.chat.completions.create(model="tiny", messages=long, stream=True)


def test_only_the_servers_own_origin_passes_and_only_under_a_name_that_is_its_own(start):
    def status(server, host, origin=None):
        body = {"prompt": "a", "max_tokens": 1}
        return fetch(server.url, body, Host=host, Origin=origin or f"http://{host}")[0]

    local, public = start(hosts=("llm.example",)), start(hosts=("*",))
    assert [status(local, host) for host in ("localhost:81", "llm.example", "a.example")] == [
        200,
        200,
        403,
    ]
    assert [status(public, host) for host in ("192.0.2.7:81", "a.example")] == [200, 403]
    for origin in ("http://localhost:82", "http://localhost", "null"):
        assert status(local, "localhost:81", origin) == 403


def test_the_pages_files_need_no_key_and_nothing_else_is_open(start):
    url = start(api_key="secret").url
    status, _, headers = fetch(url, None, "/", "GET")
    assert (status, "default-src 'none'" in headers["content-security-policy"]) == (200, True)
    assert fetch(url, None, "/", "GET", Host="a.example")[0] == 403
    assert (
        fetch(url, {"text": "a"}, "/markdown")[0]
        == fetch(url, None, "/page/../v1/models", "GET")[0]
        == 401
    )
