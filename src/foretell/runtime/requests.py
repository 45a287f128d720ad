"""A prompt and its keyword options, checked once and turned into a Request."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import numpy as np

from foretell.chat.chat import Asked, Chat
from foretell.chat.parser import PLAIN_TEXT
from foretell.chat.tools import Offer
from foretell.core import checks
from foretell.core.errors import ContextLengthError, ForetellError
from foretell.core.prefixes import common_length
from foretell.core.sampling import Sampling
from foretell.engine.request import Request
from foretell.runtime.defaults import Defaults
from foretell.settings.declaration import declared
from foretell.settings.options import Options, checked
from foretell.text.response_format import ResponseFormat
from foretell.text.tokenizer import Prompt, Tokenizer

_LEAST_TEMPERATURE = 1e-6  # below it float32 logits cannot tell sampling from greedy
_MOST_CHARACTERS_A_TOKEN = 64  # lets a huge text be refused without tokenizing it
_PIECE_CHARACTERS = 1 << 16
_SEAM = 64  # more tokens than cutting a text in two could add


@dataclass(frozen=True)
class RequestBuilder:
    """Builds requests for one model."""

    tokenizer: Tokenizer
    vocab_size: int
    context: int
    defaults: Defaults
    chat: Chat
    shares_caches: bool = True  # between requests
    finds_turns: bool = False  # `instructions` and `user_end`, which take two more renderings

    def build(self, prompt: Prompt, options: Options, *, inline: bool = False) -> Request:
        """With `inline`, a chat's reasoning stays in its content."""
        given = checked(options)
        seed = given.get("seed", self.defaults.modelfile.seed)
        stops = checks.texts("stop", given.get("stop")) + self.defaults.stop
        specials = self.tokenizer.special_tokens.items() if stops else ()
        request = self.begin(prompt, options, inline=inline)
        if not request.chat and (given.get("think") or given.get("chat_template_kwargs")):
            raise ForetellError("think and chat_template_kwargs need chat messages as the prompt")
        tokens, prediction = self._checked(request.prompt), given.get("prediction")
        room = self.context - len(tokens)
        return replace(
            request,
            prompt=tokens,
            max_tokens=min(
                given.get("max_tokens", self.defaults.modelfile.max_tokens or room), room
            ),
            sampling=self._sampling(given),
            seed=secrets.randbits(64) if seed is None else seed,
            ends=frozenset() if given.get("ignore_eos") else request.ends,
            stop=stops,
            tags={t: text for t, text in specials if text in "".join(stops)} | dict(request.tags),
            rejection=given.get("verify") == "rejection",
            prediction=tuple(self.encode("prediction", prediction) if prediction else ()),
            logprobs=bool(given.get("logprobs") or given.get("top_logprobs")),
            top_logprobs=given.get("top_logprobs", 0),
            trace=bool(given.get("trace")),
            scope=None if self.shares_caches else object(),
        )

    def scoring(self, prompt: Prompt, continuation: str | Sequence[int]) -> Request:
        """Asks for the log-probabilities of the continuation's tokens."""
        begun = self.build(prompt, {})
        if isinstance(continuation, str):
            tokens = self.encode("continuation", continuation)
            if begun.continues_prompt:  # then the tokenizer must put no space before it
                vocabulary = self.chat.vocabulary
                tokens = vocabulary.encode_spelling(continuation, vocabulary.controls)
        elif isinstance(continuation, Iterable):
            tokens = list(continuation)
        else:
            raise checks.refusal("the continuation", "text or token ids", continuation)
        whole = self._checked([*begun.prompt, *tokens])
        return Request(
            prompt=whole, parser=PLAIN_TEXT, score_from=len(begun.prompt), scope=begun.scope
        )

    def begin(self, prompt: Prompt, options: Options, *, inline: bool = False) -> Request:
        """The prompt's tokens, not yet checked, and what follows from its kind."""
        response_format = ResponseFormat.read(options.get("response_format"))
        decode = response_format.decode if response_format else None
        asked = _asked(prompt, options, response_format, inline)
        if asked.messages:
            asked = replace(asked, messages=self.defaults.opened(asked.messages))
            prepared = self.chat.prepare(asked)  # the template writes any start token itself
            tokens = self._chat_tokens(prepared.text)
            starts = self.chat.starts(asked) if self.finds_turns else ("", "")
            instructions, user_end = (self._shared(start, tokens) for start in starts)
            return Request(
                prompt=tuple(tokens),
                instructions=instructions,
                user_end=user_end,
                chat=prepared.conversation,
                ends=self.chat.ends,
                continues_prompt=asked.continues,
                tags=self.chat.tags,
                parser=prepared.parser,
                grammar=prepared.grammar,
                decode=decode,
            )
        if asked.offer.callable or asked.continues:
            raise ForetellError("tools and continue_final_message need chat messages as the prompt")
        if isinstance(prompt, str):
            prompt = self.encode("prompt", prompt, special=True) if prompt else []
        elif not isinstance(prompt, list | tuple | range | np.ndarray):
            raise checks.refusal("the prompt", "text, chat messages or token ids", prompt)
        return Request(
            prompt=tuple(cast(Sequence[int], prompt)),
            ends=self.defaults.ends,
            continues_prompt=True,
            parser=PLAIN_TEXT,
            grammar=self.chat.compile(response_format) if response_format else None,
            decode=decode,
        )

    def _chat_tokens(self, text: str) -> list[int]:
        return self.chat.tokens(text, self.encode("prompt", text))

    def _shared(self, start: str, tokens: Sequence[int]) -> int:
        """How many of a prompt's first tokens are also those of `start`."""
        with suppress(ContextLengthError):
            return (
                common_length(np.array(self._chat_tokens(start)), np.array(tokens)) if start else 0
            )
        return 0

    def _checked(self, tokens: Sequence[object]) -> tuple[int, ...]:
        if not tokens:
            raise ForetellError("the prompt is empty")
        if len(tokens) >= self.context:
            raise self._too_long(f"the prompt has {len(tokens)}, which leaves no room to answer")
        return tuple(checks.integer("a token id", t, 0, self.vocab_size - 1) for t in tokens)

    def encode(self, what: str, text: str, *, special: bool = False) -> list[int]:
        if len(text) > self.context * _MOST_CHARACTERS_A_TOKEN:
            raise self._too_long(f"the {what} has {len(text)} characters")
        if len(text) > _PIECE_CHARACTERS:  # counted in pieces, to stop once it is too long
            starts = range(0, len(text), _PIECE_CHARACTERS)
            pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
            counts = (len(self.tokenizer.encode(each, special=False)) - _SEAM for each in pieces)
            if any(total > self.context for total in accumulate(counts)):
                raise self._too_long(f"the {what} has more")
        return self.tokenizer.encode(text, special=special)

    def _too_long(self, problem: str) -> ContextLengthError:
        return ContextLengthError(
            f"this model's maximum context length is {self.context} tokens, but {problem}"
        )

    def _sampling(self, given: Mapping[str, Any]) -> Sampling:
        numbers = {}
        for name, setting in declared(Options).items():
            if setting.kind and name in Sampling.__annotations__:
                value = given.get(name, self.defaults.sampling.get(name))
                numbers[name] = setting.check(name, setting.default if value is None else value)
        if numbers["temperature"] < _LEAST_TEMPERATURE:
            numbers["temperature"] = 0
        self.defaults.refuse_unimplemented(samples=bool(numbers["temperature"]))
        return Sampling(
            **numbers | {"top_k": min(numbers["top_k"], self.vocab_size)},
            logit_bias=self._bias(given.get("logit_bias") or {}),
            penalty_window=self.defaults.penalty_window,
            bans=self.defaults.bans,
        )

    def _bias(self, bias: object) -> dict[int, float]:
        if not isinstance(bias, Mapping):
            raise checks.refusal("logit_bias", "a dictionary from token ids to numbers", bias)
        return {
            checks.integer("a token id in logit_bias", token, 0, self.vocab_size - 1): (
                checks.number("a value in logit_bias", amount, -100, 100)
            )
            for token, amount in bias.items()
        }


def _asked(
    prompt: Any, options: Options, response_format: ResponseFormat | None, inline: bool
) -> Asked:
    """It has no messages if the prompt is no chat."""
    variables, think = options.get("chat_template_kwargs") or {}, options.get("think")
    if not isinstance(variables, Mapping):
        raise checks.refusal("chat_template_kwargs", "a dictionary", variables)
    if not isinstance(think, bool | None):
        think = checks.integer("think, unless it is True or False,", think, 0) or False
    is_chat = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
    return Asked(
        prompt if is_chat else (),
        variables,
        Offer.read(*map(options.get, ("tools", "tool_choice", "parallel_tool_calls"))),
        think,
        bool(options.get("continue_final_message") or variables.get("continue_final_message")),
        inline,
        response_format,
    )
