import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from foretell import DraftModel
from foretell.backends.native.model import NativeModel
from foretell.settings.spec import EngineConfig

import tiny

CHAT = [{"role": "user", "content": tiny.TEXT}]
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "is_bright": {"type": "boolean"}},
    "required": ["colour", "is_bright"],
    "additionalProperties": False,
}


def chat(client, messages=CHAT, **options):
    return client.chat.completions.create(
        model="tiny", messages=messages, **{"max_tokens": 30} | options
    )


def test_a_chat_has_openais_shape_and_the_librarys_text(client, llm):
    options = {"temperature": 0.8, "seed": 5, "presence_penalty": 0.5, "top_logprobs": 2}
    extra = {"top_k": 40, "min_p": 0.01, "ignore_eos": True}
    parts = [{"type": "text", "text": text} for text in (tiny.TEXT[:9], tiny.TEXT[9:])]
    messages = [{"role": "user", "content": parts}]
    reply = chat(
        client,
        messages,
        logprobs=True,
        logit_bias={"7": 2},
        extra_body=extra | {"novel": 1},
        **options,
    )
    joined = [{"role": "user", "content": f"{tiny.TEXT[:9]}\n\n{tiny.TEXT[9:]}"}]
    expected = llm.generate(joined, max_tokens=30, logit_bias={7: 2}, **options, **extra)
    (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [entry.logprob for entry in choice.logprobs.content] == expected.logprobs
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 30
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.stats.prompt_tokens,
        30,
    )
    assert 0 < reply.speculation["accepted"] < reply.speculation["drafted"]


def test_streamed_equals_not_streamed(client):
    options = {"n": 3, "temperature": 1, "seed": 1, "stop": ["e", "\x10"]}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    deltas = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    for choice in whole.choices:
        own = [delta for delta in deltas if delta.index == choice.index]
        assert "".join(delta.delta.content for delta in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-1].speculation["drafted"] > 0
    with client.completions.with_streaming_response.create(
        model="tiny", prompt="a", max_tokens=2, stream=True
    ) as raw:
        assert raw.text().endswith("data: [DONE]\n\n")


def test_there_is_no_small_default_length(client):
    reply = client.completions.create(model="tiny", prompt="a", extra_body={"ignore_eos": True})
    assert reply.usage.total_tokens == 512
    assert chat(client, max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("prompts", [["a", "bc"], [[5, 6], [7]]])
def test_batched_prompts(client, llm, prompts):
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, max_tokens=8, logprobs=1)
    texts = [choice.text for choice in Completion.model_validate(reply.to_dict()).choices]
    assert texts == [llm.generate(p, max_tokens=8).text for p in prompts for _ in range(2)]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("length", [1, 2, 300])
def test_echo_scores_the_prompt_as_transformers_does(client, reference, length, max_tokens):
    prompt = tiny.random_tokens(length)
    expected = torch.tensor(tiny.reference_logits(reference, prompt)).log_softmax(-1)
    for _ in range(2):  # the second time its prefix is cached
        reply = client.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens
        )
        first, *rest = reply.choices[0].logprobs.token_logprobs
        own = [
            *expected[range(length - 1), prompt[1:]].tolist(),
            *[expected[-1].max().item()] * max_tokens,
        ]
        assert (first, rest) == (None, pytest.approx(own, abs=1e-4))
        assert reply.usage.completion_tokens == max_tokens


def test_echo_gives_each_tokens_place_in_the_text(client):
    choice = client.completions.create(
        model="tiny",
        prompt=list(tiny.tokenizer().encode("aéb"))[1:],
        echo=True,
        logprobs=0,
        max_tokens=0,
    ).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("aéb", [0, 1, 2, 2])


def test_predicted_outputs_on_both_routes(client, llm):
    letters = dict.fromkeys(llm.tokenizer.encode("abcdefghijklmnop")[1:], 30)
    options = {"logit_bias": letters, "max_tokens": 60}
    for create, prompt in (
        (client.chat.completions.create, {"messages": CHAT}),
        (client.completions.create, {"prompt": "a"}),
    ):
        text = llm.generate(*prompt.values(), **options).text
        body = {
            "draft": "none",
            "prediction": {"type": "content", "content": text[:30] + "zz" + text[32:]},
        }
        usage = create(model="tiny", extra_body=body, **prompt, **options).usage
        assert usage.completion_tokens == 60
        assert usage.completion_tokens_details.accepted_prediction_tokens > 20
        assert usage.completion_tokens_details.rejected_prediction_tokens > 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_schema_holds_while_drafters_guess_prose(client, llm, temperature):
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    options = {"response_format": format, "max_tokens": 80, "temperature": temperature, "seed": 2}
    reply = chat(client, **options)
    plain = llm.generate(CHAT, trace=True, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        plain.text,
        "stop",
    )
    assert list(json.loads(plain.text)) == SCHEMA["required"]
    assert 0 < reply.speculation["accepted"] < reply.speculation["drafted"]
    assert "grammar" in {emitted.source for traced in plain.trace for emitted in traced.emitted}


def test_json_object(client):
    assert (
        chat(client, response_format={"type": "json_object"}).choices[0].message.content[0] == "{"
    )


def test_a_request_can_turn_drafting_off_but_name_no_model(client, draft):
    assert chat(client, extra_body={"draft": "none"}).speculation["drafted"] == 0
    with pytest.raises(openai.BadRequestError, match="draft"):
        chat(client, extra_body={"draft": draft})


@pytest.mark.parametrize("shared", [True, False])
def test_a_second_turn_runs_only_its_new_tokens_if_sharing_is_on(
    start, llm, draft, monkeypatch, shared
):
    config = EngineConfig(prefix_bytes=1 << 26, across_requests=shared)
    client = start(drafters=DraftModel(draft, gamma=2), config=config).client
    first, rows, forward = tiny.random_tokens(500), [], NativeModel.forward
    second = [*first, 1, 2, 3]
    expected = llm.generate(second, max_tokens=4).text
    client.completions.create(model="tiny", prompt=first, max_tokens=4)
    monkeypatch.setattr(
        NativeModel,
        "forward",
        lambda m, steps, taps=(): rows.append(len(steps[0].tree)) or forward(m, steps),
    )
    reply = client.completions.create(model="tiny", prompt=second, max_tokens=4)
    assert reply.choices[0].text == expected
    assert reply.usage.prompt_tokens_details.cached_tokens == (500 if shared else 0)
    assert sum(rows) < 30 if shared else sum(rows) > 1000


def test_greedy_seeded_and_unseeded_requests_together(client):
    kinds = [{"temperature": 0}, {"temperature": 1, "seed": 3}, {"temperature": 1}] * 3

    def text(options):
        return chat(client, max_tokens=80, **options).choices[0].message.content

    with ThreadPoolExecutor(9) as pool:
        texts = list(pool.map(text, kinds))
    assert (set(texts[::3]), set(texts[1::3])) == ({text(kinds[0])}, {text(kinds[1])})
    assert len(set(texts[2::3])) == 3


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="only the model tiny"):
        client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("length", [1, 3, 300])
def test_every_choice_echoes_the_scores_of_the_prompt(client, llm, length):
    prompt = tiny.random_tokens(length)
    reply = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=0, n=3, max_tokens=2
    )
    expected = [None, *llm.score(prompt[:1], prompt[1:])]
    assert [choice.logprobs.token_logprobs[:length] for choice in reply.choices] == [expected] * 3
