"""Control tokens that are spelled in a user's or a tool's text, kept as text.

Each spelling is broken by a mark that survives any template. The prompt is tokenized with the
marks in it, and the stretches that hold one are then tokenized again, in pieces, without it.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import regex

from foretell.chat.messages import Turn
from foretell.text.tokenizer import Tokenizer
from foretell.text.vocabulary import Vocabulary


class Controls:
    """The control tokens: special ones, and other added ones that the chat template writes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Callable[[], Vocabulary]) -> None:
        source = str(tokenizer.inner.chat_template)
        self._vocabulary = vocabulary
        self._ids = {
            token: added.content
            for token, added in tokenizer.inner.added_tokens_decoder.items()
            if added.special or (added.content in source and added.content[0] in "<[")
        }
        self._spellings = regex.compile(r"\L<all>", all=list(self._ids.values()))
        self.mark = f"mark{secrets.randbelow(10**24):024}mark"

    def marked(self, value: Any) -> Any:
        """The value with the control tokens in each of its strings marked."""
        if isinstance(value, str) and self._ids:
            return self._spellings.sub(lambda found: found[0][0] + self.mark + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        return list(map(self.marked, value)) if isinstance(value, list | tuple) else value

    def marked_turns(self, turns: Sequence[Turn]) -> list[Turn]:
        """The assistant's text and the opening system messages keep their control tokens. A later
        system message does not, since agents quote files in their reminders."""
        marked, is_opening = [], True
        for turn in turns:
            is_opening = is_opening and turn["role"] == "system"
            is_trusted = is_opening or turn["role"] == "assistant"
            keys = turn.keys() & {"tool_calls"} if is_trusted else turn
            marked.append(turn | {key: self.marked(turn[key]) for key in keys})
        return marked

    def unmarked(self, tokens: list[int]) -> list[int]:
        vocabulary, mark, result = self._vocabulary(), self.mark.encode(), []
        for _, group in groupby(tokens, self._ids.__contains__):
            stretch = list(group)
            if mark in (data := vocabulary.text(stretch)):
                stretch = [
                    token for piece in data.split(mark) for token in vocabulary.encode(piece)
                ]
            result += stretch
        return result
