"""One model's conversations: a prompt for each, and all that is needed to read the reply."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from foretell.chat import harmony
from foretell.chat.constraints import AfterReasoning, Reasoning, answer_rule, no_call_rule
from foretell.chat.controls import Controls
from foretell.chat.declared import DeclaredParser, declared_think_tags, declared_triggers
from foretell.chat.formats import HERMES, CallFormat, relatives
from foretell.chat.messages import Turn, normalized
from foretell.chat.parser import Expectation, ReplyParser, ThinkTags
from foretell.chat.probes import Probes
from foretell.chat.rendering import Renderer
from foretell.chat.tools import Offer
from foretell.core.errors import ForetellError, explained
from foretell.core.protocols import Grammar, Parser
from foretell.core.sequence import Conversation
from foretell.text.grammar import Compiled, Grammars
from foretell.text.lark import Lark, literal
from foretell.text.response_format import ResponseFormat
from foretell.text.tokenizer import Tokenizer
from foretell.text.vocabulary import Vocabulary

_NO_CALLS = {"role": "system", "content": "No tool can be called for this reply. Answer directly."}
_STAND_IN = "Where does a message of the user begin?"
_WRAPPER = ("<response>", "</response>")  # Granite 3's, around an answer that follows reasoning


@dataclass(frozen=True)
class Asked:
    """The checked settings of a request that affect its conversation."""

    messages: Sequence[object]
    variables: Mapping[str, Any]
    offer: Offer
    think: bool | int | None = None
    continues: bool = False  # the final message
    inline: bool = False  # reasoning stays in the content
    response_format: ResponseFormat | None = None

    @property
    def reasoning_limit(self) -> int | None:
        """In tokens."""
        return 0 if self.think is False else None if self.think is True else self.think


@dataclass(frozen=True)
class Prepared:
    text: str  # it may hold marks, so `Chat.tokens` must see its tokens
    conversation: Conversation
    parser: Callable[[Sequence[str]], Parser]
    grammar: Callable[[Parser], Grammar] | None


class Chat:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: frozenset[int]) -> None:
        self.probes = Probes(tokenizer)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._model_ends = ends

    @cached_property
    def ends(self) -> frozenset[int]:
        """The tokens that end a turn."""
        ends = self._model_ends | self.probes.turn_ends
        return ends - {self.probes.added.get(harmony.END)} if self._has_channels else ends

    @cached_property
    def tags(self) -> dict[int, str]:
        """The special tokens that the parser must see."""
        parts = [*(self.probes.think_tags or ()), *(f.spelling for f in relatives(self._format))]
        return {
            token: text
            for token, text in self._tokenizer.special_tokens.items()
            if token not in self.ends and (self._declared or any(text in part for part in parts))
        }

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer)

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.vocabulary, self._vocab_size, self.ends, self.tags)

    def prepare(self, asked: Asked) -> Prepared:
        if not (asked.inline or self._declared or self.probes.splits_reasoning):
            raise ForetellError(
                f"{self._tokenizer.name} marks its reasoning in an unknown way, so its answer "
                "cannot be told apart; serve it with --reasoning inline, or give the prompt as text"
            )
        turns, variables = normalized(self._messages(asked)), self._variables(asked)
        text, conversation = self._renderer.render(turns, variables, asked.offer.tools)
        if self._has_channels:
            return self._in_channels(asked, text, conversation)
        think = self.probes.think_tags or ThinkTags()
        begun = turns[-1]["content"] if asked.continues else ""
        opened = text.rstrip().endswith(think.opener + think.label) or (
            think.opener in begun and think.closer not in begun
        )
        if opened and asked.think is False:
            closing = f"{think.closer}\n\n"
            text, conversation, opened = text + closing, replace(conversation, begun=closing), False
        is_over = text.rstrip().endswith(think.closer) or (bool(begun) and not opened)
        expected = Expectation(
            think=None if is_over else think,
            opened=opened,
            inline=asked.inline,
            formats=relatives(self._format) if asked.offer.callable else (),
            offer=asked.offer,
            wrapper=_WRAPPER if self._asks_for_wrapper(asked, text) else None,
        )
        parser: Callable[[Sequence[str]], Parser] = partial(ReplyParser, expected)
        if self._declared:
            parser = partial(DeclaredParser, self._declared, text, asked.offer)
        reasons = expected.think is not None and self.probes.think_tags is not None
        answer = self._answer_grammar(asked, spaced=reasons)
        limit = asked.reasoning_limit
        grammar: Callable[[Parser], Grammar] | None = answer
        if reasons and (answer or limit is not None):
            grammar = partial(AfterReasoning, self._reasoning(think, limit), answer)
        return Prepared(text, conversation, parser, grammar)

    def starts(self, asked: Asked) -> tuple[str, str]:
        """Two texts with which its prompt should begin: what precedes the first user's message, and
        the turns up to the latest one. The first is made without anything that a user gave."""
        turns, variables = normalized(self._messages(asked)), self._variables(asked)
        variables = variables | {"add_generation_prompt": False, "continue_final_message": False}

        def rendered(turns: list[Turn], variables: dict[str, Any]) -> str:
            with suppress(ForetellError):
                return self._renderer.render(turns, variables, asked.offer.tools)[0]
            return ""

        opening = list(takewhile(lambda turn: turn["role"] == "system", turns))
        impersonal = {key: value for key, value in variables.items() if key != "documents"}
        text = rendered([*opening, {"role": "user", "content": _STAND_IN}], impersonal)
        last = max((at for at, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)
        return text.partition(_STAND_IN)[0], rendered(turns[:last], variables) if last else ""

    def compile(self, format: ResponseFormat) -> Compiled:
        lark = Lark()
        return self.grammars.compile(lark, format.rule(lark))

    def tokens(self, text: str, encoded: list[int]) -> list[int]:
        return self._renderer.tokens(text, encoded)

    @cached_property
    def _renderer(self) -> Renderer:
        controls = Controls(self._tokenizer, lambda: self.vocabulary)
        return Renderer(self._tokenizer, self.probes, controls, self._format, self._is_general)

    @cached_property
    def _format(self) -> CallFormat:
        """The template's tool-call format, or the commonest one if it has no known format."""
        return self.probes.call_format or HERMES

    @property
    def _has_channels(self) -> bool:
        return self._format is harmony.HARMONY

    @cached_property
    def _declared(self) -> Any:
        """The checkpoint's `response_template`, unless a built-in format reads the same."""
        if self._has_channels:
            return None
        probes = self.probes
        think = declared_think_tags(probes.declared or {})
        same = not think or (probes.think_tags and probes.think_tags.closer == think.closer)
        return None if same and probes.renders_calls and probes.call_format else probes.declared

    @property
    def _is_general(self) -> bool:
        """Whether the model was not trained on the format, as far as anyone can tell."""
        return not self.probes.call_format and not self._declared

    def _messages(self, asked: Asked) -> Sequence[object]:
        """A model that was only told how to call would dodge a ban by making up another tag."""
        is_banned = asked.offer.tools and not asked.offer.callable
        reminds = is_banned and self._is_general and not asked.continues
        return [*asked.messages, _NO_CALLS] if reminds else asked.messages

    def _variables(self, asked: Asked) -> dict[str, Any]:
        variables: dict[str, Any] = {"continue_final_message": True} if asked.continues else {}
        if asked.think is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), bool(asked.think))
        if asked.think and self.probes.needs_effort:
            variables["reasoning_effort"] = "medium"
        return variables | dict(asked.variables)

    def _asks_for_wrapper(self, asked: Asked, text: str) -> bool:
        """Whether the template itself asks for it, and not only a message that the prompt holds."""
        pair = "".join(_WRAPPER)
        if asked.inline or asked.response_format or pair not in self.probes.source:
            return False
        return text.count(pair) > repr((asked.messages, asked.offer.tools)).count(pair)

    def _in_channels(self, asked: Asked, text: str, conversation: Conversation) -> Prepared:
        expected = Expectation(
            think=None if asked.continues else harmony.THINK,
            inline=asked.inline,
            formats=[harmony.HARMONY] if asked.offer.callable else (),
            offer=asked.offer,
        )
        parser = partial(harmony.HarmonyParser, expected)
        return Prepared(text, conversation, parser, self._channels_grammar(asked))

    def _channels_grammar(self, asked: Asked) -> Callable[[Parser], Grammar] | None:
        """It binds the headers too, since they say what a message is. The model reasons once."""
        offer, format, limit = asked.offer, asked.response_format, asked.reasoning_limit
        if asked.continues and offer.required:
            raise ForetellError(
                f"{self._tokenizer.name} can make no call after an answer has begun"
            )
        if asked.continues:
            return self.compile(format) if format else None
        free = not (offer.held or offer.is_narrowed)
        if free and not format and limit is None:
            return None
        lark = Lark()
        with explained("the tools' schemas are not valid"):
            content = format.rule(lark) if format else None
            message = harmony.message_rule(lark, content, offer, free=free)
        if limit == 0:
            return self.grammars.compile(lark, message)
        opening = self.grammars.compile(lark, f"{literal(harmony.THINK.opener)} | {message}")
        later = self.grammars.compile(lark, f"{literal(harmony.START)} {message}")
        reasoning = replace(self._reasoning(harmony.THINK, limit), opening=opening)
        return partial(AfterReasoning, reasoning, later)

    def _answer_grammar(self, asked: Asked, *, spaced: bool) -> Compiled | None:
        offer, lark = asked.offer, Lark()
        content = asked.response_format.rule(lark) if asked.response_format else None
        if offer.tools and not offer.callable and not content:
            return self.grammars.compile(lark, no_call_rule(lark, self._triggers, offer))
        free = not (offer.held or offer.is_narrowed or self._is_general)
        binds_calls = offer.callable and (content or not free)
        if binds_calls and self._declared and not self.probes.call_format:
            if content or offer.required:
                raise ForetellError(
                    f"no grammar is known for the calls of {self._tokenizer.name}, so it takes "
                    "neither a required call nor tools with a response_format"
                )
            binds_calls = False  # they are only checked
        if not content and not binds_calls:
            return None
        format = self._format if binds_calls else None
        with explained("the tools' schemas are not valid"):
            rule = answer_rule(lark, content, format, offer, spaced=spaced, free=free)
        return self.grammars.compile(lark, rule)

    @property
    def _triggers(self) -> list[str]:
        if self._declared and not self.probes.call_format:
            return declared_triggers(self._declared)
        return [each.trigger for each in relatives(self._format)]

    def _reasoning(self, think: ThinkTags, limit: int | None) -> Reasoning:
        added = self.probes.added
        closer = [added[think.closer]] if think.closer in added else None
        closer = closer or self.vocabulary.encode_spelling(think.closer, self.tags)
        return Reasoning(added.get(think.opener), closer, limit, self.ends, self._vocab_size)
