"""A prompt and its keyword options, checked once and turned into a Request."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, cast

import numpy as np

from foretell.chat.chat import Asked, Chat
from foretell.chat.tools import Offer
from foretell.core import checks
from foretell.core.errors import ContextLengthError, ForetellError
from foretell.core.sampling import Sampling
from foretell.engine.request import Request
from foretell.runtime.defaults import Defaults
from foretell.settings.options import Options
from foretell.text.lark import Lark
from foretell.text.response_format import ResponseFormat
from foretell.text.tokenizer import Prompt, Tokenizer

MOST_TOP_LOGPROBS = 100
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

    def build(self, prompt: Prompt, options: Options, *, inline: bool = False) -> Request:
        """With `inline`, a chat's reasoning stays in its content."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        seed = checks.optional_integer("seed", options.get("seed"), -(2**63), 2**64 - 1)
        seed = self.defaults.modelfile.seed if seed is None else seed
        top = checks.integer("top_logprobs", options.get("top_logprobs", 0), 0, MOST_TOP_LOGPROBS)
        verify = checks.one_of("verify", options.get("verify", "match"), ("match", "rejection"))
        asked = checks.optional_integer("max_tokens", options.get("max_tokens"), 1)
        stops = checks.texts("stop", options.get("stop")) + self.defaults.stop
        specials = self.tokenizer.special_tokens.items() if stops else ()
        request = self.begin(prompt, options, inline=inline)
        if not request.chat and (options.get("think") or options.get("chat_template_kwargs")):
            raise ForetellError("think and chat_template_kwargs need chat messages as the prompt")
        tokens = self.checked(request.prompt)
        room = self.context - len(tokens)
        return replace(
            request,
            prompt=tokens,
            max_tokens=min(asked or self.defaults.modelfile.max_tokens or room, room),
            sampling=self._sampling(options),
            seed=secrets.randbits(64) if seed is None else seed,
            ends=frozenset() if options.get("ignore_eos") else request.ends,
            stop=stops,
            tags={t: text for t, text in specials if text in "".join(stops)} | dict(request.tags),
            rejection=verify == "rejection",
            prediction=self._prediction(options.get("prediction")),
            logprobs=bool(options.get("logprobs") or top),
            top_logprobs=top,
            trace=bool(options.get("trace")),
            scope=None if self.shares_caches else object(),
        )

    def begin(self, prompt: Prompt, options: Options, *, inline: bool = False) -> Request:
        """The prompt's tokens, not yet checked, and what follows from its kind."""
        response_format = ResponseFormat.read(options.get("response_format"))
        decode = response_format.decode if response_format else None
        asked = _asked(prompt, options, response_format, inline)
        if asked.messages:
            asked = replace(asked, messages=self.defaults.opened(asked.messages))
            prepared = self.chat.prepare(asked)  # the template writes any start token itself
            encoded = self.encode("prompt", prepared.text, special=False)
            return Request(
                prompt=tuple(self.chat.tokens(prepared.text, encoded)),
                chat=prepared.conversation,
                max_tokens=1,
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
        lark = Lark()
        rule = response_format.rule(lark) if response_format else None
        compiled = self.chat.grammars.compile(lark, rule) if rule else None
        return Request(
            prompt=tuple(cast(Sequence[int], prompt)),
            max_tokens=1,
            ends=self.defaults.ends,
            continues_prompt=True,
            grammar=compiled,
            decode=decode,
        )

    def checked(self, tokens: Sequence[object]) -> tuple[int, ...]:
        if not tokens:
            raise ForetellError("the prompt is empty")
        if len(tokens) >= self.context:
            raise self._too_long(f"the prompt has {len(tokens)}, which leaves no room to answer")
        return tuple(checks.integer("a token id", t, 0, self.vocab_size - 1) for t in tokens)

    def encode(self, what: str, text: str, *, special: bool) -> list[int]:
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

    def _prediction(self, text: object) -> tuple[int, ...]:
        if not isinstance(text, str | None):
            raise checks.refusal("prediction", "text", text)
        return tuple(self.encode("prediction", text, special=False)) if text else ()

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        def setting(name: str, neutral: float) -> object:
            given = (options.get(name), self.defaults.sampling.get(name), neutral)
            return next(value for value in given if value is not None)

        def number(name: str, neutral: float, low: float, high: float) -> float:
            return checks.number(name, setting(name, neutral), low, high)

        temperature = number("temperature", 0, 0, 100)
        self.defaults.refuse_unimplemented(samples=temperature >= _LEAST_TEMPERATURE)
        return Sampling(
            logit_bias=self._bias(options.get("logit_bias") or {}),
            repetition_penalty=number("repetition_penalty", 1, 0.01, 100),
            presence_penalty=number("presence_penalty", 0, -2, 2),
            frequency_penalty=number("frequency_penalty", 0, -2, 2),
            penalty_window=self.defaults.penalty_window,
            bans=self.defaults.bans,
            temperature=temperature if temperature >= _LEAST_TEMPERATURE else 0,
            top_k=min(checks.integer("top_k", setting("top_k", 0), 0), self.vocab_size),
            top_p=number("top_p", 1, 0, 1),
            min_p=number("min_p", 0, 0, 1),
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
