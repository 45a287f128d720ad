"""A prompt and its keyword options, checked once and turned into a Request."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, TypedDict, cast

import numpy as np

from foretell.api.defaults import Defaults
from foretell.api.drafts import Draft
from foretell.core import checks
from foretell.core.context import Conversation
from foretell.core.errors import ContextLengthError, ForetellError
from foretell.core.sampling import Sampling
from foretell.engine.request import Request
from foretell.text.grammar import Grammars
from foretell.text.tokenizer import Message, Prompt, Tokenizer

MOST_TOP_LOGPROBS = 100
_LEAST_TEMPERATURE = 1e-6  # below it float32 logits cannot tell sampling from greedy
_MOST_CHARACTERS_A_TOKEN = 64  # lets a huge text be refused without tokenizing it
_PIECE_CHARACTERS = 1 << 16
_SEAM = 64  # more tokens than cutting a text in two could add


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `stream` and `generate_many`."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    trace: bool
    chat_template_kwargs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    prediction: str | None
    verify: Literal["match", "rejection"]
    draft: Draft


@dataclass(frozen=True)
class Reader:
    """Reads requests for one model."""

    tokenizer: Tokenizer
    vocab_size: int
    context: int
    defaults: Defaults
    grammars: Grammars
    shares_caches: bool = True  # between requests

    def read(self, prompt: Prompt, options: Options, begun: str = "") -> Request:
        """`begun` starts a chat's answer on the model's behalf."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        variables = options.get("chat_template_kwargs") or {}
        tokens = self._tokens(prompt, variables, begun)
        chat = None
        if _is_chat(prompt):  # a copy, since the caller may go on to add to its list
            chat = Conversation(tuple(cast(Sequence[Message], prompt)), variables, begun)
        room = self.context - len(tokens)
        seed = checks.optional_integer("seed", options.get("seed"), -(2**63), 2**64 - 1)
        top = checks.integer("top_logprobs", options.get("top_logprobs", 0), 0, MOST_TOP_LOGPROBS)
        verify = checks.one_of("verify", options.get("verify", "match"), ("match", "rejection"))
        asked = checks.optional_integer("max_tokens", options.get("max_tokens"), 1)
        return Request(
            prompt=tokens,
            chat=chat,
            max_tokens=min(asked or room, room),
            sampling=self._sampling(options),
            seed=secrets.randbits(64) if seed is None else seed,
            ends=frozenset() if options.get("ignore_eos") else self.defaults.ends,
            stop=checks.texts("stop", options.get("stop")) + self.defaults.stop,
            continues_prompt=chat is None,
            rejection=verify == "rejection",
            prediction=self._prediction(options.get("prediction")),
            logprobs=bool(options.get("logprobs") or top),
            top_logprobs=top,
            trace=bool(options.get("trace")),
            grammar=self.grammars.compile(options.get("response_format")),
            scope=None if self.shares_caches else object(),
        )

    def _tokens(self, prompt: Prompt, variables: Mapping[str, Any], begun: str) -> tuple[int, ...]:
        if not isinstance(variables, Mapping):
            raise checks.refusal("chat_template_kwargs", "a dictionary", variables)
        tokens: Sequence[object]
        if isinstance(prompt, str):
            tokens = self._encode("prompt", prompt, special=True) if prompt else []
        elif _is_chat(prompt):  # the template writes any start token itself
            text = self.tokenizer.render_chat(cast(Sequence[Message], prompt), variables)
            tokens = self._encode("prompt", text + begun, special=False)
        elif isinstance(prompt, list | tuple | range | np.ndarray):
            tokens = list(prompt)
        else:
            raise checks.refusal("the prompt", "text, chat messages or token ids", prompt)
        if not tokens:
            raise ForetellError("the prompt is empty")
        if len(tokens) >= self.context:
            raise self._too_long(f"the prompt has {len(tokens)}, which leaves no room to answer")
        return tuple(checks.integer("a token id", t, 0, self.vocab_size - 1) for t in tokens)

    def _encode(self, what: str, text: str, *, special: bool) -> list[int]:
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
        return tuple(self._encode("prediction", text, special=False)) if text else ()

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        def setting(name: str, neutral: float) -> object:
            given = (options.get(name), self.defaults.sampling.get(name), neutral)
            return next(value for value in given if value is not None)

        def number(name: str, neutral: float, low: float, high: float) -> float:
            return checks.number(name, setting(name, neutral), low, high)

        temperature = number("temperature", 0, 0, 100)
        return Sampling(
            logit_bias=self._bias(options.get("logit_bias") or {}),
            repetition_penalty=number("repetition_penalty", 1, 0.01, 100),
            presence_penalty=number("presence_penalty", 0, -2, 2),
            frequency_penalty=number("frequency_penalty", 0, -2, 2),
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


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
