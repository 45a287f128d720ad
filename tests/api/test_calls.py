import asyncio
import sys
import threading
import time
from dataclasses import dataclass
from typing import Literal

import pytest
from pydantic import TypeAdapter

from foretell import AnswerError, ForetellError, api
from foretell.runtime.building import Target

from actors import actor
from chats import USER


def test_async_calls_give_the_same_and_cancelling_ends_the_request(llm):
    async def main():
        result = await llm.agenerate("a", max_tokens=9)
        pieces = [piece async for piece in llm.astream("a", max_tokens=9)]
        assert result.text == "".join(piece.content for piece in pieces) == expected
        task = asyncio.create_task(llm.agenerate("a", ignore_eos=True))
        while not (jobs := list(llm._model.queue.jobs)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert jobs[0].cancelled
        with pytest.raises(ForetellError, match="stopped before it finished"):
            jobs[0].result()

    expected = llm.generate("a", max_tokens=9).text
    asyncio.run(main())


async def read(llm, how, prompt, **options):
    if how == "agenerate":
        return (await llm.agenerate(prompt, **options)).text
    return "".join([piece.text async for piece in llm.astream(prompt, **options)])


@pytest.mark.parametrize("how", ["agenerate", "astream"])
@pytest.mark.parametrize("step", ["render", "load", "pass"])
def test_the_event_loop_goes_on_and_can_cancel_while_a_request_waits(
    llm, draft, how, step, monkeypatch
):
    model, waiting, go_on = llm._model, threading.Event(), threading.Event()
    owner, name = {
        "render": (model.requests.chat, "prepare"),
        "load": (Target, "load_draft"),
        "pass": (model.target.model, "forward"),
    }[step]
    original, released = getattr(owner, name), []

    def slow(*arguments):
        waiting.set()
        released.append(go_on.wait(30))  # false if the loop was blocked, and could not set it
        return original(*arguments)

    async def main():
        task = asyncio.create_task(read(llm, how, [USER], draft=draft, max_tokens=5))
        await asyncio.to_thread(waiting.wait, 30)
        if step != "pass":  # and so do the requests that need none of that
            assert await read(llm, how, "a", max_tokens=5) == expected
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        go_on.set()

    expected = llm.generate("a", max_tokens=5).text
    monkeypatch.setattr(owner, name, slow)
    asyncio.run(main())
    deadline = time.monotonic() + 30
    while len(model.engine.scheduler) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert set(released) == {True}
    assert len(model.engine.scheduler) == 0


def test_astream_keeps_the_messages_that_it_was_given_and_refuses_at_the_first_read(llm):
    async def main():
        messages = [USER]
        pieces = llm.astream(messages, max_tokens=5)
        messages.append({"role": "assistant", "content": "later"})
        assert [piece async for piece in pieces][-1].result.stats.prompt_tokens == expected
        refused = llm.astream("")
        with pytest.raises(ForetellError, match="the prompt is empty"):
            await anext(refused)

    expected = llm.generate([USER], max_tokens=1).stats.prompt_tokens
    asyncio.run(main())


@pytest.mark.parametrize("prompt", ["abc", [USER], [5]])
def test_score_gives_the_log_probabilities_that_generation_gave(llm, prompt):
    letters = dict.fromkeys(llm.tokenizer.encode("abcdefgh")[1:], 50)
    result = llm.generate(prompt, max_tokens=12, logprobs=True, logit_bias=letters)
    assert llm.score(prompt, result.text) == llm.score(prompt, result.tokens) == result.logprobs
    assert llm.score(prompt, "") == []


def test_an_error_among_many_prompts_says_which(llm):
    with pytest.raises(ForetellError, match=r"prompts\[1\]: the prompt is empty"):
        llm.generate_many(["a", "", "b"])


@pytest.mark.parametrize("options", [{"think": 8}, {"chat_template_kwargs": {"style": "brief"}}])
def test_what_only_a_chat_can_obey_is_refused_with_raw_text(llm, options):
    with pytest.raises(ForetellError, match="need chat messages"):
        llm.generate("Tides", **options)
    assert llm.generate("Tides", max_tokens=1, think=False, chat_template_kwargs={}).tokens


def test_errors_can_take_the_place_of_results(target):
    llm = actor(target, lambda prompt: "[1, 1]" if "twice" in prompt else "[1]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    options = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    prompts = [[USER], "", [{"role": "user", "content": "twice"}], [USER]]
    first, empty, broken, last = llm.generate_many(prompts, errors="return", **options)
    assert (first.parsed, last.parsed) == ([1], [1])
    assert (type(empty), str(empty)) == (ForetellError, "the prompt is empty")
    assert isinstance(broken, AnswerError)
    for bad in ({"errors": "ignore"}, {"errors": "return", "top_p": 2}):
        with pytest.raises(ForetellError, match=f"{[*bad][-1]} must be"):
            llm.generate_many(prompts, **bad)


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "shown"),
    [(True, 0, True), (True, 99, False), (False, 0, False)],
)
def test_a_long_batch_shows_progress_on_a_terminal(
    llm, capsys, monkeypatch, is_terminal, quiet_seconds, shown
):
    monkeypatch.setattr(api, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(
        sys.modules[api.tqdm.__module__], "are_progress_bars_disabled", lambda _: False
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    llm.generate_many(["a", "b", "c"], max_tokens=2)
    assert ("/3 " in capsys.readouterr().err) == shown


@dataclass
class Tide:
    state: Literal["low", "high"]


@pytest.mark.parametrize(
    ("kind", "says", "parsed"),
    [
        (list[Tide], '[{"state": "low"}, {"state": "high"}]', [Tide("low"), Tide("high")]),
        (Tide | None, '{"state": "low"}', Tide("low")),
        (Literal["yes", "no"], '"no"', "no"),
        (tuple[int, bool], "[3, true]", (3, True)),
        (TypeAdapter(dict[str, int]), '{"a": 1}', {"a": 1}),
    ],
)
def test_a_response_format_is_any_type_that_pydantic_takes(target, kind, says, parsed):
    assert actor(target, says).generate([USER], response_format=kind).parsed == parsed


def test_a_type_holds_the_answer_to_its_schema_or_is_refused(llm):
    assert llm.generate("a", response_format=Literal["yes", "no"]).parsed in ("yes", "no")
    for kind in (threading.Thread, "json", ["a"]):
        with pytest.raises(ForetellError, match="response_format"):
            llm.generate("a", response_format=kind)
