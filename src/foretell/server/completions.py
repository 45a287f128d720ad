"""/v1/completions."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from pydantic import StrictInt

from foretell.core.errors import ForetellError
from foretell.core.results import Piece, Result, Score
from foretell.engine.request import Request
from foretell.server.bodies import Many
from foretell.server.choices import Choice, ChoicesBody, ChoicesReply, TopCount, scores_of
from foretell.server.encoding import Json
from foretell.server.replies import Serving
from foretell.server.settings import MOST_CHOICES
from foretell.server.unimplemented import Neutrals
from foretell.settings.options import Options
from foretell.text.infill import infill
from foretell.text.offsets import Offsets, offsets_in


class CompletionBody(ChoicesBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(str | list[int], self.prompt)]
        return cast(list[str | list[int]], self.prompt)

    def _neutrals(self) -> Neutrals:
        return {**super()._neutrals(), "add_special_tokens": (True,)}


class Echo(NamedTuple):
    """A prompt that goes before the answer."""

    text: str
    offsets: Sequence[int]
    alone: bool  # the new token is left out


class TextChoice(Choice):
    """A token's log-probability is sent once its text is, so no offset lies past a stop string."""

    def __init__(self, serving: Serving, request: Request, echo: Echo | None) -> None:
        super().__init__(serving, request)
        self.counts_tokens = not (echo and echo.alone)
        self._echo = echo
        self._length = 0  # of the text sent so far
        self._waiting = deque[tuple[int, Score | None, int]]()  # tokens, with scores and offsets
        start = len(echo.text) if echo else 0
        self._offsets = Offsets(self._vocabulary, start) if self._vocabulary else None

    def delta(self, piece: Piece) -> Json:
        echo, self._echo = self._echo, None
        text = (echo.text if echo else "") + piece.text * self.counts_tokens
        reason = (piece.result and piece.result.finish_reason) if self.counts_tokens else "length"
        self._length += len(text)
        if not self._offsets:
            return {"text": text, "logprobs": None, "finish_reason": reason}
        if echo:
            scores = [None, *self.prompt_scores]
            self._waiting += zip(self.request.prompt, scores, echo.offsets, strict=True)
        if self.counts_tokens:
            offsets = map(self._offsets.next, piece.tokens)
            self._waiting += zip(piece.tokens, scores_of(piece), offsets, strict=True)
        due = []
        while self._waiting and (reason or self._waiting[0][2] < self._length):
            due.append(self._waiting.popleft())
        logprobs = {
            "tokens": (self.text_of(token) for token, _, _ in due),
            "token_logprobs": (score and score.logprob for _, score, _ in due),
            "top_logprobs": (score and self._top(token, score) for token, score, _ in due),
            "text_offset": iter([min(offset, self._length) for _, _, offset in due]),
        }
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def body(self, deltas: Sequence[Json], result: Result) -> Json:
        return {"text": "".join(delta["text"] for delta in deltas)}

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """Of tokens that spell the same, the chosen one counts, or else the likelier."""
        top: dict[str, float] = {}
        for other, logprob in score.top.items():
            top.setdefault(self.text_of(other), logprob)
        return top | {self.text_of(token): score.logprob}


def _read(
    serving: Serving, prompt: str | list[int], options: Options, body: CompletionBody
) -> Request:
    tokenizer, suffix = serving.model.tokenizer, body.suffix
    filled = infill(tokenizer, prompt, suffix) if suffix and isinstance(prompt, str) else None
    if suffix and not filled:
        raise ForetellError("suffix needs a text prompt and a model with fill-in-the-middle tokens")
    request = serving.read(filled.prompt if filled else prompt, options, body)
    return replace(request, ends=request.ends | filled.ends) if filled and request.ends else request


def completion(serving: Serving, body: CompletionBody) -> ChoicesReply:
    model, options, prompts = serving.model, serving.options(body), body.prompts()
    if len(prompts) * (body.n or 1) > MOST_CHOICES:
        raise ForetellError(f"n times the number of prompts must be at most {MOST_CHOICES}")
    if body.echo and body.suffix:
        raise ForetellError("a request takes echo or suffix, not both")
    options |= {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0}
    echo_only = bool(body.echo) and options.get("max_tokens") == 0
    if echo_only:
        options["max_tokens"] = 1
    choices = []
    for prompt in prompts:
        request, echo = _read(serving, prompt, options, body), None
        if body.echo:
            text = (
                prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt, special=True)
            )
            vocabulary = model.requests.chat.vocabulary if request.logprobs else None
            echo = Echo(text, offsets_in(text, prompt, vocabulary) if vocabulary else (), echo_only)
        # Only the first choice scores the prompt. Prompts are read in order, so it is done first.
        scored = replace(request, score_from=1) if echo and request.logprobs else request
        choices.append(first := TextChoice(serving, scored, echo))
        for choice in range(1, body.n or 1):
            choices.append(TextChoice(serving, replace(request, choice=choice), echo))
            choices[-1].prompt_scores = first.prompt_scores
    return ChoicesReply(serving, body, choices, is_chat=False)
