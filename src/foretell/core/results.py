"""What generation returns."""

import html
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length"]
PartKind = Literal["reasoning", "content", "call", "arguments"]
Verdict = Literal["accepted", "rejected", "unreached"]

TARGET = "target"  # the source of a token that no drafter supplied
TINTS = {
    "grammar": "#d08a1d",
    "model": "#2e9e44",
    "lookup": "#2f7fe0",
    "recycled": "#12a0a8",
    "prediction": "#b55ad6",
}


def ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None


class Progress(NamedTuple):
    """Of a prompt that takes long to read, after each chunk of it."""

    done: int  # tokens, with those that a cache held
    total: int
    seconds_left: float

    def __str__(self) -> str:
        minutes, seconds = divmod(round(self.seconds_left), 60)
        return f"{self.done:,} of {self.total:,} tokens, {minutes}:{seconds:02} left"


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The prompt's pass gives the first token. Passes and decode time are those after it."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache
    new_tokens: int
    target_passes: int
    drafted: int  # nodes verified
    accepted: int  # of those, the ones in the output
    prefill_seconds: float
    decode_seconds: float
    offered_by_depth: tuple[int, ...]  # rounds that reached each depth with a guess there
    accepted_by_depth: tuple[int, ...]
    prediction_drafted: int
    prediction_accepted: int

    @property
    def tokens_per_second(self) -> float | None:
        return ratio(self.new_tokens - 1, self.decode_seconds)

    @property
    def tokens_per_pass(self) -> float | None:
        return ratio(self.new_tokens - 1, self.target_passes)

    @property
    def acceptance_rate(self) -> float | None:
        return ratio(self.accepted, self.drafted)


@dataclass(frozen=True, kw_only=True)
class Guess:
    """A drafted token. Probabilities are the models' own, before any sampling setting."""

    token: int
    text: str
    parent: int  # index among the round's guesses; -1 follows the text so far
    source: str
    draft_probability: float | None  # None where no model drafted it
    target_probability: float
    verdict: Verdict  # "unreached" lies below a rejected guess, or past the end


@dataclass(frozen=True, kw_only=True)
class Emitted:
    """A token of the output, with the text that it completed."""

    token: int
    text: str
    source: str  # "target" for the target's replacement or bonus token


@dataclass(frozen=True, kw_only=True)
class Round:
    guesses: tuple[Guess, ...]
    emitted: tuple[Emitted, ...]


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]


class Part(NamedTuple):
    """A stretch of a reply. A call's text is its name, and its arguments follow as JSON."""

    kind: PartKind
    text: str
    id: str = ""  # of a call


def text_of_kind(kind: PartKind, parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def as_message(parts: Iterable[Part]) -> dict[str, Any]:
    """In the shape of OpenAI's chat API."""
    texts: dict[str, list[str]] = {"content": []}
    calls: list[tuple[Part, list[str]]] = []
    for part in parts:
        if part.kind == "call":
            calls.append((part, []))
        elif part.kind == "arguments":
            calls[-1][1].append(part.text)
        else:
            key = "content" if part.kind == "content" else "reasoning_content"
            texts.setdefault(key, []).append(part.text)
    message: dict[str, Any] = {"role": "assistant"} | {k: "".join(v) for k, v in texts.items()}
    for call, arguments in calls:
        function = {"name": call.text, "arguments": "".join(arguments)}
        message.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return message


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    tokens: list[int]  # new tokens only; an end token is here and not in `text`
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    trace: list[Round] | None = None
    message: dict[str, Any] = field(default_factory=dict)  # to append to a chat's messages
    parsed: Any = None  # the content as `response_format` asked for it, if it is whole
    stop_string: str | None = field(default=None, repr=False)  # that ended it
    reasoning_tokens: int = field(default=0, repr=False)

    def _repr_html_(self) -> str:
        """For notebooks: the text, tinted by source if it was traced."""
        spans = [(e.text, e.source) for traced in self.trace or () for e in traced.emitted]
        body = "".join(
            f'<span title="{source}" style="color:{TINTS.get(source, "inherit")}">'
            f"{html.escape(text)}</span>"
            for text, source in spans or [(self.text, "")]
        )
        return f'<pre class="tex2jax_ignore" style="white-space:pre-wrap">{body}</pre>'


@dataclass(frozen=True)
class Piece:
    """One round's share of the output. The last piece carries the result."""

    text: str
    tokens: list[int]
    result: Result | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    round: Round | None = None  # with trace=True
    parts: tuple[Part, ...] = field(default=(), repr=False)
    prompt_scores: tuple[Score, ...] = field(default=(), repr=False)  # in a piece with no tokens

    @property
    def content(self) -> str:
        return text_of_kind("content", self.parts)

    @property
    def reasoning(self) -> str:
        return text_of_kind("reasoning", self.parts)


def stats_as_dict(stats: Stats) -> dict[str, Any]:
    ratios = ("tokens_per_second", "tokens_per_pass", "acceptance_rate")
    return asdict(stats) | {name: getattr(stats, name) for name in ratios}


def as_dict(result: Result) -> dict[str, Any]:
    """For JSON, without what was not asked for, or a message that only repeats the text."""
    fields = asdict(result) | {"stats": stats_as_dict(result.stats)}
    del fields["stop_string"], fields["reasoning_tokens"]
    if result.message == {"role": "assistant", "content": result.text}:
        del fields["message"]
    return {name: value for name, value in fields.items() if value is not None}
