"""The target's answers, for a draft that has another tokenizer."""

from collections.abc import Mapping

from foretell.chat.messages import normalized
from foretell.core.sequence import Conversation
from foretell.distill.examples import Example
from foretell.drafters.translation import translate_prompt
from foretell.runtime.sources import Source
from foretell.settings.options import Options
from foretell.text.tokenizer import Prompt
from foretell.text.vocabulary import Vocabulary


def as_text(
    examples: Mapping[int, Example],
    prompts: Mapping[int, Prompt],
    options: Options,
    target: Source,
    draft: Source,
) -> dict[int, Example]:
    """Each prompt as the draft will see it, and each answer's text in the draft's tokens.

    The target's runners-up have no counterpart there, so each place has one right token.
    """
    theirs, own = Vocabulary(target.tokenizer), Vocabulary(draft.tokenizer)
    ends, end = target.defaults().ends, draft.tokenizer.inner.eos_token_id
    variables = options.get("chat_template_kwargs") or {}
    translated = {}
    for line, example in examples.items():
        chat = None
        if not isinstance(prompts[line], str):
            chat = Conversation(normalized(prompts[line]), variables)
        prompt, rest = translate_prompt(theirs, own, example.prompt, chat)
        answer = own.encode(rest + theirs.text(example.answer))
        if example.answer[-1] in ends and end is not None:
            answer.append(end)
        if prompt and answer:
            translated[line] = Example(prompt, answer, [[t] for t in answer], [[0.0]] * len(answer))
    return translated
