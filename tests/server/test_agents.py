"""Tool loops through the official clients."""

import json
import re

import anthropic
import openai
import pytest
from openai.types.responses import Response
from server.test_guards import fetch

import actors
import tiny
from actors import tool

TIDES = tool("tides", port="string")
FUNCTION = TIDES["function"]
ASK = [{"role": "user", "content": "Tides?"}]


def says(prompt):
    """Two calls at once, then one, and then the answer."""
    ports = {0: ["Brest", "Cóbh"], 2: ["Oslo"]}.get(prompt.count("High at"), [])
    calls = (json.dumps({"name": "tides", "arguments": {"port": port}}) for port in ports)
    written = "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    thought = "" if prompt.endswith("</think>") else "<think>Let me look.</think>"
    return thought + ("Wait." + written if ports else "All done.")


@pytest.fixture
def agent(start, target):
    return lambda script=says, **settings: start(loaded=actors.loaded(target, script), **settings)


def check_history(server):
    prompt = server.model.requests.tokenizer.decode(server.model.prompts[-1])
    assert re.findall(r"High at (\w{4})", prompt) == ["Bres", "Cóbh", "Oslo"]
    assert (prompt.count("<tool_call>"), prompt.count("<think>Let me look.</think>Wait.")) == (3, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_openais_chat(agent, stream):
    server, messages, reasons = agent(), list(ASK), []
    while "stop" not in reasons:
        options = {"model": "tiny", "messages": messages, "tools": [TIDES]}
        if stream:
            with server.client.chat.completions.stream(**options) as events:
                (choice,) = events.get_final_completion().choices
        else:
            (choice,) = server.client.chat.completions.create(**options).choices
        messages.append(choice.message)
        reasons.append(choice.finish_reason)
        for call in choice.message.tool_calls or ():
            port = json.loads(call.function.arguments)["port"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"High at {port}"})
    assert reasons == ["tool_calls", "tool_calls", "stop"]
    assert (choice.message.reasoning_content, choice.message.content) == (
        "Let me look.",
        "All done.",
    )
    check_history(server)


@pytest.mark.parametrize("stream", [False, True])
def test_openais_responses(agent, stream):
    server, items, calls = agent(), list(ASK), True
    while calls:
        tools = [{"type": "function", **FUNCTION, "strict": False}]
        options = {"model": "tiny", "input": items, "tools": tools, "instructions": "Be brief."}
        if stream:
            with server.client.responses.stream(**options) as events:
                seen = list(events)
                response = events.get_final_response()
            assert [event.sequence_number for event in seen] == list(range(len(seen)))
            deltas = (event.delta for event in seen if event.type == "response.output_text.delta")
            assert "".join(deltas) == response.output_text
        else:
            response = Response.model_validate(server.client.responses.create(**options).to_dict())
        items += response.output
        for call in (calls := [item for item in response.output if item.type == "function_call"]):
            output = f"High at {json.loads(call.arguments)['port']}"
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": output}
            )
    assert (response.output[0].content[0].text, response.output_text) == (
        "Let me look.",
        "All done.",
    )
    assert response.usage.input_tokens_details.cached_tokens > 200
    check_history(server)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_falls_back_from_threads_to_whole_conversations(agent, stream):
    @anthropic.beta_tool
    def tides(port: str) -> str:
        return f"High at {port}"

    server = agent()
    runner = anthropic.Anthropic(base_url=server.url, api_key="a").beta.messages.tool_runner(
        model="tiny",
        messages=ASK,
        tools=[tides],
        thinking={"type": "enabled", "budget_tokens": 100},
        max_tokens=300,
        max_iterations=4,
        stream=stream,
    )
    assert runner.until_done().content[-1].text == "All done."
    check_history(server)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_messages(agent, stream):
    server, messages, reasons = agent(api_key="secret"), list(ASK), []
    client = anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0)
    while "end_turn" not in reasons:
        tools = [{"name": "tides", "input_schema": FUNCTION["parameters"]}]
        options = {"model": "tiny", "messages": messages, "tools": tools, "system": "Be brief."}
        options["thinking"] = {"type": "enabled", "budget_tokens": 100}
        count = client.messages.count_tokens(**options).input_tokens
        if stream:
            with client.messages.stream(max_tokens=300, **options) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(max_tokens=300, **options)
        assert count == message.usage.input_tokens + message.usage.cache_read_input_tokens
        reasons.append(message.stop_reason)
        results = [
            {
                "type": "tool_result",
                "tool_use_id": use.id,
                "content": f"High at {use.input['port']}",
            }
            for use in message.content
            if use.type == "tool_use"
        ]
        messages += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
    assert reasons == ["tool_use", "tool_use", "end_turn"]
    assert (message.content[0].thinking, message.content[1].text) == ("Let me look.", "All done.")
    check_history(server)

    stopped = client.messages.create(
        model="tiny", messages=ASK, max_tokens=50, stop_sequences=["it"]
    )
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Wa",
        "stop_sequence",
        "it",
    )
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.create(
            model="tiny", messages=ASK, max_tokens=1
        )
    assert refused.value.body["error"]["type"] == "authentication_error"
    client.close()


def test_reasoning_can_be_switched_or_left_inline(agent):
    def message(server, **options):
        reply = server.client.chat.completions.create(model="tiny", messages=ASK, **options)
        return reply.choices[0].message.to_dict()

    def script(prompt):
        return "Hi" if prompt.endswith("</think>") else "<think>\nHm\n</think>\n\nHi"

    plain = {"role": "assistant", "content": "Hi"}
    assert (
        message(agent(script), reasoning_effort="none")
        == message(agent(script, defaults={"think": False}))
        == plain
    )
    assert (
        message(agent(script, defaults={"think": False}), reasoning_effort="low")[
            "reasoning_content"
        ]
        == "Hm"
    )
    assert message(agent(script, inline_reasoning=True)) == plain | {"content": script("")}


def test_the_older_functions_and_a_call_that_is_cut_off(agent):
    create = agent().client.chat.completions.create
    (choice,) = create(model="tiny", messages=ASK, functions=[FUNCTION]).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == (
        "function_call",
        '{"port": "Brest"}',
    )
    (choice,) = create(model="tiny", messages=ASK, tools=[TIDES], max_tokens=74).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments[-1]) == (
        "length",
        "r",
    )


def test_structured_responses_and_what_is_stateful(client):
    schema = {"type": "json_schema", "name": "x", "schema": {"enum": [{"a": 1}]}}
    assert (
        client.responses.create(model="tiny", input="a", text={"format": schema}).output_text
        == '{"a": 1}'
    )
    assert (
        client.responses.create(model="tiny", input="a", max_output_tokens=2).status == "incomplete"
    )
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="tiny", input="a", previous_response_id="resp_1")


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_regex": "(yes|no)"},
        {"guided_choice": ["yes", "no"]},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"grammar": 'root ::= word\nword ::= "yes" | "no"'},
        {"guided_grammar": 'start: "yes" | "no"'},
        {"json_schema": {"enum": ["yes", "no"]}},
    ],
)
def test_constraints_under_other_servers_names(client, constraint):
    text = (
        client.completions.create(model="tiny", prompt="a", extra_body=constraint).choices[0].text
    )
    assert text.strip('"') in ("yes", "no")


def test_minus_one_is_none(client):
    options = {"prompt": "a" * 500, "temperature": 5, "seed": -1, "max_tokens": -1}
    first, second = (client.completions.create(model="tiny", **options) for _ in range(2))
    assert first.choices[0].text != second.choices[0].text


def test_a_suffix_is_filled_in_before(start, target):
    tokenizer = actors.words(
        special=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")
    )
    server = start(loaded=actors.loaded(target, "b<|fim_pad|>x", tokenizer))
    assert (
        server.client.completions.create(model="tiny", prompt="a", suffix="c").choices[0].text
        == "b"
    )
    assert (
        tokenizer.decode(server.model.prompts[0])
        == "<s><|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
    )


def test_offsets_agree_with_the_text_after_a_start_token_and_at_a_stop(agent):
    options = {"prompt": "né ", "echo": True, "logprobs": 1, "stop": "END"}
    (choice,) = agent("a<|open|>bEND").client.completions.create(model="tiny", **options).choices
    assert (choice.text, choice.logprobs.text_offset) == (
        "né ab",
        [0, 0, 1, 1, 2, 3, 4, 4, 5, 5, 5],
    )


def test_tokenize_and_detokenize(start):
    url, words = start().url, tiny.tokenizer()

    def post(route, **body):
        return json.loads(fetch(url, body, route)[1])

    tokens = words.encode("é" * 600)
    assert post("/tokenize", prompt="é" * 600) == {
        "tokens": tokens,
        "count": 1201,
        "max_model_len": 512,
    }
    assert post("/tokenize", content="é")["tokens"] == tokens[1:3]
    assert (
        post("/detokenize", **post("/tokenize", messages=ASK))["prompt"]
        == "<s>[user]Tides?[assistant]"
    )
    assert "token id" in post("/detokenize", tokens=[-1])["error"]["message"]
