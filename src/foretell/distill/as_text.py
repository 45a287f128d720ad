"""The target's answers, for a draft that has another tokenizer."""

from collections.abc import Mapping

from foretell.api.models import Source
from foretell.api.options import Options
from foretell.chat.messages import normalized
from foretell.core.context import Conversation
from foretell.distill.lessons import Lesson
from foretell.drafters.translation import translate_prompt
from foretell.text.tokenizer import Prompt
from foretell.text.vocabulary import Vocabulary


def as_text(
    lessons: Mapping[int, Lesson],
    prompts: Mapping[int, Prompt],
    options: Options,
    target: Source,
    draft: Source,
) -> dict[int, Lesson]:
    """Each prompt as the draft will see it, and each answer's text in the draft's tokens.

    The target's runners-up have no counterpart there, so each place has one right token.
    """
    theirs, own = Vocabulary(target.tokenizer), Vocabulary(draft.tokenizer)
    ends, end = target.defaults().ends, draft.tokenizer.inner.eos_token_id
    variables = options.get("chat_template_kwargs") or {}
    translated = {}
    for line, lesson in lessons.items():
        chat = None
        if not isinstance(prompts[line], str):
            chat = Conversation(normalized(prompts[line]), variables)
        prompt, rest = translate_prompt(theirs, own, lesson.prompt, chat)
        answer = own.encode(rest + theirs.text(lesson.answer))
        if lesson.answer[-1] in ends and end is not None:
            answer.append(end)
        if prompt and answer:
            translated[line] = Lesson(prompt, answer, [[t] for t in answer], [[0.0]] * len(answer))
    return translated
