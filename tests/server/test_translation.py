"""What a request says reaches the chat layer, or the request is refused by name."""

import json

import pytest
from server.test_guards import fetch

from foretell.server.chat import ChatBody
from foretell.server.completions import CompletionBody
from foretell.server.messages_body import MessagesBody
from foretell.server.responses import ResponsesBody

import actors

ASK = {"role": "user", "content": "Tides?"}
USE = {"type": "tool_use", "id": "c1", "name": "tides", "input": {}}
FUNCTION = {"type": "function", "name": "tides", "parameters": {"type": "object"}}
BODIES = {
    "completions": {"prompt": "a"},
    "chat/completions": {"messages": [ASK]},
    "responses": {"input": [ASK]},
    "messages": {"messages": [ASK]},
}


def texts(*given):
    return [{"type": "text", "text": text} for text in given]


def turns(*messages, **fields):
    return MessagesBody.model_validate({"messages": messages, **fields}).turns()


def post(url, route, fields):
    status, text, _ = fetch(url, BODIES[route] | {"max_tokens": 2} | fields, f"/v1/{route}")
    return status, json.loads(text)


def test_only_the_billing_line_is_dropped():
    line = "x-anthropic-billing-header: cc_version=1; cch=2;"
    right = [{"role": "system", "content": texts("Be brief.")}, ASK]
    for system in (f"{line}\nBe brief.", f"{line}\r\nBe brief.", texts(line, "Be brief.")):
        assert turns(ASK, system=system) == right
    assert turns(ASK, system=line) == [ASK]
    assert turns(ASK, system=f"Explain {line}")[0]["content"] == texts(f"Explain {line}")


def test_blocks_stay_apart_and_results_keep_their_ids():
    thoughts = [{"type": "thinking", "thinking": text} for text in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "c2", "content": texts("12", "7")},
        {"type": "tool_result", "tool_use_id": "c1", "content": "none", "is_error": True},
    ]
    own, *rest = turns(
        {"role": "assistant", "content": [*thoughts, *texts("c", "d"), USE, USE | {"id": "c2"}]},
        {"role": "user", "content": results},
    )
    assert (own["reasoning_content"], own["content"]) == (texts("a", "b"), texts("c", "d"))
    assert [call["id"] for call in own["tool_calls"]] == ["c1", "c2"]
    assert rest == [
        {"role": "tool", "tool_call_id": "c2", "content": "12\n\n7"},
        {"role": "tool", "tool_call_id": "c1", "content": "Error: none"},
    ]


def test_a_reminder_beside_results_is_no_user_turn():
    def roles(*blocks):
        return [turn["role"] for turn in turns({"role": "user", "content": blocks})]

    result = {"type": "tool_result", "tool_use_id": "c1", "content": "noon"}
    reminder, word = texts("<system-reminder>\nIt is late.\n</system-reminder>\n", "Stop.")
    assert roles(result, reminder) == ["tool", "system"]
    assert roles(result, reminder, word) == ["tool", "user"]
    assert roles(reminder) == ["user"]


def test_a_system_message_can_expire_and_can_change_the_effort():
    note = {"role": "system", "content": "Be brief."}
    brief = note | {"clear_at": "next_user_message"}
    assert (turns(ASK, brief), turns(ASK, brief, ASK)) == ([ASK, note], [ASK, ASK])
    change = {"role": "system", "output_config": {"effort": "low"}}
    body = MessagesBody(messages=[ASK, change], output_config={"effort": "max"})
    assert body.turns() == [ASK]
    assert body.options()["chat_template_kwargs"] == {"reasoning_effort": "low"}


@pytest.mark.parametrize("effort", ["minimal", "low", "high", "xhigh", "max"])
def test_every_effort_reaches_the_template(effort):
    bodies = (
        ChatBody(messages=[ASK], reasoning_effort=effort),
        ResponsesBody(input="a", reasoning={"effort": effort}),
        MessagesBody(messages=[ASK], output_config={"effort": effort}),
    )
    for body in bodies:
        assert body.options()["chat_template_kwargs"] == {"reasoning_effort": effort}
    assert [body.options().get("think") for body in bodies] == [*[effort != "minimal"] * 2, None]


def test_the_parts_of_a_prediction_are_one_text():
    body = ChatBody(messages=[ASK], prediction={"content": texts("a", "b")})
    assert body.options()["prediction"] == "ab"


def test_no_setting_hides_another():
    body = CompletionBody(prompt="a", max_tokens=None, n_predict=5, stop=[], stop_sequences=["x"])
    assert (body.options()["max_tokens"], body.options()["stop"]) == (5, ["x"])
    body = ResponsesBody(input="a", text={"format": {"type": "text"}}, guided_regex="a+")
    assert body.options()["response_format"] == {"type": "regex", "regex": "a+"}
    body = ChatBody(messages=[ASK], tools=[FUNCTION], functions=[{"name": "older"}])
    assert [tool["name"] for tool in body.options()["tools"]] == ["tides", "older"]
    shown = {"name": "tides", "input_schema": {}, "input_examples": [{"port": "Cóbh"}]}
    assert (
        "Cóbh" in MessagesBody(messages=[ASK], tools=[shown]).options()["tools"][0]["description"]
    )


def test_repeat_last_n_bounds_the_penalties(client):
    def tokens(**fields):
        options = {"prompt": "a", "max_tokens": 60, "logprobs": 0, "logit_bias": {"70": 30}}
        reply = client.completions.create(model="tiny", extra_body=fields, **options)
        return reply.choices[0].logprobs.tokens

    favourite = tokens()[0]
    assert tokens(repeat_penalty=100, repeat_last_n=0) == [favourite] * 60
    for last, places in ((9, range(0, 60, 10)), (-1, [0])):
        seen = tokens(repeat_penalty=100, repeat_last_n=last, ignore_eos=True)
        assert [at for at, token in enumerate(seen) if token == favourite] == list(places)


def test_what_would_change_the_answer_and_is_not_implemented_is_refused_by_name(start):
    url = start().url
    compaction = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    custom = {"type": "custom", "name": "edit", "format": {"type": "yaml"}}
    for route, fields, named in [
        *((route, {"mirostat": 2, "min_tokens": 5}, "mirostat, min_tokens") for route in BODIES),
        ("completions", {"suffix": "b"}, "suffix"),
        ("completions", {"suffix": "b", "echo": True}, "suffix"),
        ("completions", {"tools": [FUNCTION]}, "tools"),
        ("completions", {"best_of": 3, "n": 2}, "best_of"),
        ("completions", {"add_special_tokens": False}, "add_special_tokens"),
        ("completions", {"n_predict": 9}, "n_predict"),
        ("completions", {"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
        ("completions", {"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "constraint"),
        ("chat/completions", {"web_search_options": {}}, "web_search_options"),
        ("chat/completions", {"reasoning_effort": "most"}, "reasoning_effort"),
        ("chat/completions", {"thinking": {"type": "disabled"}}, "thinking"),
        ("chat/completions", {"system": "Be brief."}, "system"),
        ("responses", {"n": 2}, ": n"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs"),
        ("responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"tools": [{"type": "file_search"}]}, "file_search"),
        ("responses", {"tools": [{"type": "namespace", "name": "a", "tools": [custom]}]}, "custom"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"context_management": compaction}, "context_management"),
        ("messages", {"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ("messages", {"output_config": {"format": {"type": "yaml"}}}, "format"),
        ("messages", {"messages": [{"role": "user"}]}, "content"),
    ]:
        status, reply = post(url, route, fields)
        assert status == 400, fields
        assert named in reply["error"]["message"]


def test_neutral_values_and_what_agents_send_unasked_change_nothing(start, target):
    server = start(loaded=actors.loaded(target, "Hi."))
    neutral = {"mirostat": 0, "typical_p": 1.0, "n": 1, "best_of": 1, "echo": False, "novel": 2}
    neutral |= {"tools": [], "suffix": "", "audio": None, "grammar": "", "repeat_last_n": 64}
    codex = {
        "tools": [{"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
    }
    claude_code = {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "a"},
    }
    for route, fields in [
        *((route, neutral) for route in BODIES),
        ("responses", codex),
        ("responses", {"truncation": "auto", "text": {"verbosity": "medium"}, "reasoning": None}),
        ("messages", claude_code),
    ]:
        assert [post(server.url, route, each)[0] for each in ({}, fields)] == [200, 200], fields
        assert server.model.prompts[-1] == server.model.prompts[-2]


@pytest.mark.parametrize(("others", "shown"), [([], "tides"), ([FUNCTION], "harbour__tides")])
def test_a_function_in_a_namespace_is_offered_and_called(start, target, others, shown):
    call = f'<tool_call>\n{{"name": "{shown}", "arguments": {{}}}}\n</tool_call>'
    server = start(loaded=actors.loaded(target, call))
    group = {"type": "namespace", "name": "harbour", "description": "Ports.", "tools": [FUNCTION]}
    options = {"model": "tiny", "tools": [*others, group]}
    (item,) = server.client.responses.create(input=[ASK], **options).output
    assert (item.type, item.namespace, item.name) == ("function_call", "harbour", "tides")
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "noon"}
    server.client.responses.create(input=[ASK, item, result], **options)
    prompt = server.model.requests.tokenizer.decode(server.model.prompts[-1])
    assert call in prompt
    assert "Ports." in prompt
