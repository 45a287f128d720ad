"""What OpenAI's chat and completions routes share: a reply made of choices.

A choice that is not streamed is its streamed deltas joined, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from foretell.chat.contents import text_of
from foretell.core.results import Piece, Result, Score
from foretell.engine.request import Request
from foretell.server.bodies import Body
from foretell.server.encoding import Json
from foretell.server.replies import Reply, Serving
from foretell.server.settings import MOST_CHOICES, MOST_TOP_LOGPROBS
from foretell.server.unimplemented import Neutrals
from foretell.settings.options import Options

TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: Any

    @property
    def text(self) -> str:
        """Its parts are stretches of one text, so nothing goes between them."""
        parts = self.content
        is_split = isinstance(parts, list)
        return "".join(text_of([part]) for part in parts) if is_split else text_of(parts)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(Body):
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    prediction: Prediction | None = None

    def options(self) -> Options:
        return super().options() | {"prediction": self.prediction.text if self.prediction else ""}

    def _neutrals(self) -> Neutrals:
        return {**super()._neutrals(), "best_of": (1, self.n)}


def scores_of(piece: Piece) -> list[Score]:
    logprobs = piece.logprobs or []
    return list(map(Score, logprobs, piece.top_logprobs or [{}] * len(logprobs)))


def is_finished_call(result: Result) -> bool:
    """Whether it stopped to have its calls run."""
    return "tool_calls" in result.message and result.finish_reason == "stop"


class Choice(ABC):
    counts_tokens = True

    def __init__(self, serving: Serving, request: Request) -> None:
        self.request = request
        self.prompt_scores: list[Score] = []  # they come before any token
        # It takes a moment to build, so that is done here, off the event loop.
        self._vocabulary = serving.model.requests.chat.vocabulary if request.logprobs else None

    @abstractmethod
    def delta(self, piece: Piece) -> Json:
        """Its part of a streamed chunk."""

    @abstractmethod
    def body(self, deltas: Sequence[Json], result: Result) -> Json: ...

    def bytes_of(self, token: int) -> bytes:
        assert self._vocabulary
        return self._vocabulary.spelled(token)

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")


class ChoicesReply(Reply):
    names_events = False

    def __init__(
        self, serving: Serving, body: ChoicesBody, choices: Sequence[Choice], *, is_chat: bool
    ) -> None:
        super().__init__(serving, [choice.request for choice in choices])
        self._body = body
        self._choices = choices
        self._deltas: list[list[Json]] = [[] for _ in choices]  # if they are not streamed
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if is_chat else "cmpl-") + serving.exchange.id,
            "created": serving.created,
            "model": serving.settings.name,
            "object": kind if is_chat else "text_completion",
        }

    def advance(self, index: int, piece: Piece) -> Iterator[Json]:
        if piece.prompt_scores:
            self._choices[index].prompt_scores += piece.prompt_scores
            return
        delta = self._choices[index].delta(piece)
        if not self._body.stream:
            self._deltas[index].append(delta)
        chunk = self._head | {"choices": [{"index": index, **delta}]}
        yield chunk | self.extras() if len(self.results) == len(self.requests) else chunk

    def end(self) -> Iterator[Json]:
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._joined(index) for index in range(len(self.requests))]
        return self._head | {"choices": choices, "usage": self._usage()} | self.extras()

    def _joined(self, index: int) -> Json:
        deltas = self._deltas[index]
        parts = [delta["logprobs"] for delta in deltas if delta["logprobs"]]

        def column(key: str) -> Iterator[Any]:
            return (item for part in parts for item in part[key])

        return {
            "index": index,
            "finish_reason": deltas[-1]["finish_reason"],
            "logprobs": {key: column(key) for key in parts[0]} if parts else None,
            **self._choices[index].body(deltas, self.results[index]),
        }

    def _usage(self) -> Json:
        firsts = [r.stats for i, r in self.results.items() if not self.requests[i].choice]
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = self.total("new_tokens") * self._choices[0].counts_tokens
        accepted = self.total("prediction_accepted")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in firsts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": self.total("prediction_drafted") - accepted,
            },
        }
