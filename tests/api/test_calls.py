import asyncio
import threading

import pytest

from foretell import ForetellError

from chats import USER


def test_async_calls_give_the_same_and_cancelling_ends_the_request(llm):
    async def main():
        result = await llm.agenerate("a", max_tokens=9)
        pieces = [piece async for piece in llm.astream("a", max_tokens=9)]
        assert result.text == "".join(piece.content for piece in pieces) == expected
        task = asyncio.create_task(llm.agenerate("a", ignore_eos=True))
        while not (jobs := list(llm._runtime.scheduler._jobs)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert jobs[0].cancelled
        assert jobs[0].generation.finish_reason is None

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
    runtime, waiting, go_on = llm._runtime, threading.Event(), threading.Event()
    owner, name = {
        "render": (runtime.requests.chat, "prepare"),
        "load": (runtime.models, "load_draft"),
        "pass": (runtime.models.target, "forward"),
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
    with runtime.scheduler.idle():
        assert set(released) == {True}
        assert len(runtime.scheduler) == 0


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
