"""One choice of a response, in each route's shape.

A choice that is not streamed is its streamed deltas joined, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from foretell.api.options import Reader
from foretell.core.results import Piece, Result
from foretell.engine.generation import Score
from foretell.engine.scheduler import Job
from foretell.server.encoding import Json
from foretell.server.tools import CallParser


class Choice(ABC):
    def __init__(self, index: int, job: Job, reader: Reader) -> None:
        self.index = index
        self.job = job
        self.result: Result | None = None
        # Built here, off the event loop.
        self._vocabulary = reader.grammars.vocabulary if job.generation.request.logprobs else None
        self._begun = False

    def advance(self, piece: Piece) -> Json:
        """The choice's part of a streamed chunk."""
        self.result = piece.result
        reason = piece.result and piece.result.finish_reason
        delta = {"index": self.index, "finish_reason": reason} | self._delta(piece)
        self._begun = True
        return delta

    def whole(self, deltas: Sequence[Json]) -> Json:
        reason = deltas[-1]["finish_reason"]
        logprobs = [delta["logprobs"] for delta in deltas if delta["logprobs"]]
        joined = {key: _joined(logprobs, key) for key in logprobs[0]} if logprobs else None
        return {"index": self.index, "finish_reason": reason, "logprobs": joined} | self._body(
            deltas
        )

    @property
    def completion_tokens(self) -> int:
        return len(self.result.tokens) if self.result else 0

    @abstractmethod
    def _delta(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _body(self, deltas: Sequence[Json]) -> Json: ...

    def _bytes(self, token: int) -> bytes:
        # llguidance marks a special token with a leading 0xFF, which UTF-8 never holds.
        assert self._vocabulary
        spelled = self._vocabulary.decode_bytes([token])
        return spelled.removeprefix(b"\xff") or spelled

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


def _joined(parts: Sequence[Json], key: str) -> Iterator[Any]:
    return (item for part in parts for item in part.get(key, ()))


def _scores(piece: Piece) -> list[Score]:
    logprobs = piece.logprobs or []
    return list(map(Score, logprobs, piece.top_logprobs or [{}] * len(logprobs)))


class ChatChoice(Choice):
    def __init__(self, index: int, job: Job, reader: Reader, calls: CallParser | None) -> None:
        super().__init__(index, job, reader)
        self._calls = calls

    def _delta(self, piece: Piece) -> Json:
        delta: Json = (
            {"content": piece.text} if self._begun else {"role": "assistant", "content": piece.text}
        )
        fields: Json = {"delta": delta, "logprobs": None}
        if self._calls:
            delta["content"], calls = self._calls.push(piece.text, last=piece.result is not None)
            if calls:
                delta["tool_calls"] = calls
            if self._calls.count and piece.result and piece.result.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        if piece.logprobs:
            content = (
                self._entry(token, logprob)
                | {"top_logprobs": [self._entry(*t) for t in top.items()]}
                for token, (logprob, top) in zip(piece.tokens, _scores(piece), strict=True)
            )
            fields["logprobs"] = {"content": content}
        return fields

    def _body(self, deltas: Sequence[Json]) -> Json:
        deltas = [delta["delta"] for delta in deltas]
        message: Json = {"role": "assistant", "content": "".join(d["content"] for d in deltas)}
        if calls := list(_joined(deltas, "tool_calls")):
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
            message["content"] = message["content"] or None
        return {"message": message}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes(token))}


class TextChoice(Choice):
    """`echo` is the prompt's text, to put first, and `scores` will hold its tokens' before any
    piece comes. With `echo_only`, the new token is left out."""

    def __init__(
        self,
        index: int,
        job: Job,
        reader: Reader,
        echo: str | None,
        scores: Sequence[Score],
        *,
        echo_only: bool,
    ) -> None:
        super().__init__(index, job, reader)
        self._echo = echo
        self._prompt_scores = scores
        self._echo_only = echo_only
        self._offset = 0

    @property
    def completion_tokens(self) -> int:
        return 0 if self._echo_only else super().completion_tokens

    def _delta(self, piece: Piece) -> Json:
        generation, fields = self.job.generation, {}
        text, tokens, scores = piece.text, piece.tokens, list[Score | None](_scores(piece))
        if self._echo_only:
            text, tokens, scores, fields = "", [], [], {"finish_reason": "length"}
        if self._echo is not None and not self._begun:
            text, tokens = self._echo + text, [*generation.request.prompt, *tokens]
            scores = [None, *self._prompt_scores, *scores]
        logprobs = self._logprobs(tokens, scores) if generation.request.logprobs else None
        return {"text": text, "logprobs": logprobs, **fields}

    def _body(self, deltas: Sequence[Json]) -> Json:
        return {"text": "".join(delta["text"] for delta in deltas)}

    def _logprobs(self, tokens: Sequence[int], scores: Sequence[Score | None]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))  # characters
        return {
            "tokens": map(self._text, tokens),
            "token_logprobs": (score and score.logprob for score in scores),
            "top_logprobs": (
                score
                and {self._text(t): v for t, v in (score.top | {token: score.logprob}).items()}
                for token, score in zip(tokens, scores, strict=True)
            ),
            "text_offset": iter(offsets),
        }
