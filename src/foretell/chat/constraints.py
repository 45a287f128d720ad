"""What a reply is held to: a limit on its reasoning, and then a grammar for its answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foretell.chat.formats import CallFormat
from foretell.chat.tools import Offer
from foretell.core.protocols import Grammar, Parser
from foretell.text.lark import ANY_TEXT, Lark, lexeme, literal, without

_SPACE = r"/[ \n]{0,4}/"  # bounded, or a small model may write nothing else


def answer_rule(
    lark: Lark,
    content: str | None,
    format: CallFormat | None,
    offer: Offer,
    *,
    spaced: bool,
    free: bool,
) -> str:
    """`content` is the rule for an answer that calls nothing, or None for any text.

    `spaced` allows the white space that follows reasoning. With `free`, a call need only begin.
    """
    choices = [content] if content and not offer.required else []
    if format and format.trigger and free:
        choices.append(f"{literal(format.trigger)} {lark.any_text()}")
    elif format and (content or offer.required):
        choices.append(format.rule(lark, offer, triggered=False))
    elif format and format.trigger:
        calls = f"{lark.text_through(format.trigger)} {format.rule(lark, offer, triggered=True)}"
        return f"({calls})* {lark.any_text()}"
    elif format:
        choices += [format.rule(lark, offer, triggered=False), r"/[^{ \n](.|\n)*/"]
    return f"{_SPACE * spaced} ({' | '.join(choices)})"


def no_call_rule(lark: Lark, triggers: Sequence[str], offer: Offer) -> str:
    """Any text in which no call begins. An empty trigger stands for a call in bare JSON."""
    # With only a tag's last bracket banned, a model would write the call without it.
    stems = [trigger.rstrip(">]") for trigger in triggers if trigger]
    terms = [without(stems) if stems else ANY_TEXT]
    if "" in triggers:
        names = " | ".join(lexeme(f'{tool.name}"') for tool in offer.tools)
        terms.append(rf'~(/\s*(<\|python_tag\|>)?\{{[^{{}}]*"name": ?"/ ({names}) {ANY_TEXT})')
    return lark.terminal(" & ".join(terms))


@dataclass(frozen=True)
class Reasoning:
    opener: int | None  # the token, if the tag is one; only then can it pass a grammar
    closer: Sequence[int]
    limit: int | None  # tokens
    ends: Collection[int]
    vocab_size: int
    opening: Callable[[], Grammar] | None = None  # binds the reply's start, if not as the answer's


class AfterReasoning:
    """A Grammar. The parser has seen each token before `advance` does."""

    def __init__(
        self, reasoning: Reasoning, answer: Callable[[], Grammar] | None, parser: Parser
    ) -> None:
        self._settings = reasoning
        self._new_answer = answer
        self._parser = parser
        self._inside = parser.reasoning
        self._count = 0  # tokens of reasoning
        first = reasoning.opening or answer
        self._answer = first() if first else None

    @property
    def complete(self) -> bool:
        return self._answer is not None and not self._inside and self._answer.complete

    def forbidden(self) -> NDArray[np.bool_] | None:
        settings = self._settings
        if self._inside and (forced := self.forced()):
            return np.isin(np.arange(settings.vocab_size), forced[:1], invert=True)
        if self._answer is None:
            return None
        if self._inside:  # it owes an answer
            return np.isin(np.arange(settings.vocab_size), list(settings.ends))
        found = self._answer.forbidden()
        if found is not None and self._parser.may_reason and settings.opener is not None:
            found[settings.opener] = settings.limit == 0
        return found

    def forced(self) -> list[int]:
        closer, limit = self._settings.closer, self._settings.limit
        if not self._inside:
            return self._answer.forced() if self._answer else []
        return [] if limit is None or self._count < limit else list(closer[self._count - limit :])

    def advance(self, token: int) -> None:
        was_inside, self._inside = self._inside, self._parser.reasoning
        self._count += was_inside
        if self._answer and self._new_answer and was_inside != self._inside:
            self._answer = self._new_answer()
        elif self._answer and not self._inside:
            self._answer.advance(token)
