"""A reply is whole, or says that it is not, on each route and whether or not it is streamed."""

import json

import anthropic
import openai
import pytest
from server.test_guards import fetch

import actors

ASK = [{"role": "user", "content": "Tides?"}]
TIDES = actors.tool("tides", port="string")
FUNCTION = TIDES["function"]
BODIES = {
    "/v1/chat/completions": {"messages": ASK, "tools": [TIDES]},
    "/v1/responses": {"input": ASK, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {
        "messages": ASK,
        "tools": [{"name": "tides", "input_schema": FUNCTION["parameters"]}],
    },
}
WHOLE = '<tool_call>\n{"name": "tides", "arguments": {"port": "Brest"}}\n</tool_call>'
BROKEN = WHOLE[: WHOLE.index("est")]


def events(url, route, **fields):
    text = fetch(url, BODIES[route] | fields | {"stream": True}, route)[1]
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def closed_calls(seen):
    """The arguments of each call that an agent would run on seeing these events."""
    calls, arguments = [], ""
    for event in seen:
        match event:
            case {"type": "response.output_item.done", "item": {"arguments": text}}:
                calls.append(json.loads(text))
            case {"delta": {"partial_json": text}}:
                arguments += text
            case {"type": "content_block_stop"} if arguments:
                calls, arguments = [*calls, json.loads(arguments)], ""
    return calls


@pytest.mark.parametrize("script", [BROKEN, BROKEN + "\n</tool_call>" + WHOLE])
def test_a_broken_call_is_an_error_in_each_apis_shape(start, target, script):
    server = start(loaded=actors.loaded(target, script))
    chat, responses, messages = (body | {"model": "tiny"} for body in BODIES.values())
    for create, body in (
        (server.client.chat.completions.create, chat),
        (server.client.responses.create, responses),
    ):
        with pytest.raises(openai.UnprocessableEntityError) as failed:
            create(**body)
        assert failed.value.code == "invalid_answer"
    with pytest.raises(openai.APIError, match="call"):
        list(server.client.chat.completions.create(stream=True, **chat))
    with anthropic.Anthropic(base_url=server.url, api_key="a") as client:
        with pytest.raises(anthropic.UnprocessableEntityError, match="call"):
            client.messages.create(max_tokens=300, **messages)
        with pytest.raises(anthropic.APIStatusError, match="call"):
            list(client.messages.create(max_tokens=300, stream=True, **messages))
    for route, last in (("/v1/responses", "response.failed"), ("/v1/messages", "error")):
        seen = events(server.url, route)
        assert (seen[-1]["type"], closed_calls(seen)) == (last, [])


def test_an_answer_that_breaks_its_schema_is_an_error(start, target):
    url = start(loaded=actors.loaded(target, "[1, 1]")).url
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    for route, body in (BODIES | {"/v1/completions": {"prompt": "a"}}).items():
        body = body | {"tools": None, "guided_json": schema}
        assert fetch(url, body, route)[0] == 422
        ending = fetch(url, body | {"stream": True}, route)[1].removesuffix("data: [DONE]\n\n")
        assert '"message": ' in ending.rpartition("data: ")[2]


@pytest.mark.parametrize("end", ["port", "est", "</tool_call>"])
def test_a_call_that_the_limit_cuts_off_is_never_complete(start, target, end):
    server = start(loaded=actors.loaded(target, WHOLE * 2))
    written = WHOLE + WHOLE[: WHOLE.index(end)]
    limit = {"max_tokens": len(server.model.requests.tokenizer.encode(written, special=False))}
    chat, response, message = (
        json.loads(fetch(server.url, body | limit, route)[1]) for route, body in BODIES.items()
    )
    assert chat["choices"][0]["finish_reason"] == "length"
    assert response["status"] == "incomplete"
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert message["stop_reason"] == "max_tokens"
    whole = [{"port": "Brest"}]
    assert [block["input"] for block in message["content"]] == whole
    for route in ("/v1/responses", "/v1/messages"):
        assert closed_calls(events(server.url, route, **limit)) == whole
