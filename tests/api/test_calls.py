import asyncio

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


@pytest.mark.parametrize("prompt", ["abc", [USER], [5]])
def test_score_gives_the_log_probabilities_that_generation_gave(llm, prompt):
    letters = dict.fromkeys(llm.tokenizer.encode("abcdefgh")[1:], 50)
    result = llm.generate(prompt, max_tokens=12, logprobs=True, logit_bias=letters)
    assert llm.score(prompt, result.text) == llm.score(prompt, result.tokens) == result.logprobs
    assert llm.score(prompt, "") == []


def test_an_error_among_many_prompts_says_which(llm):
    with pytest.raises(ForetellError, match=r"prompts\[1\]: the prompt is empty"):
        llm.generate_many(["a", "", "b"])
