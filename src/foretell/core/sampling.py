"""Sampling settings, and everything that decides one draw.

A draw is the argmax of the processed logits plus Gumbel noise. The noise is a hash of the seed, the
choice, the position and the token, so it is the same whoever asks for it and whenever.
"""

import hashlib
import struct
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foretell.core.bans import NO_BANS, Bans, BanTracker

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Sampling:
    """The defaults are neutral. They apply in this order."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int = 0  # unless 0, penalties count only so many last tokens, prompt included
    bans: Bans = NO_BANS
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, slots=True)
class Edit:
    """Adds `amounts` to the logits of `tokens`, which are distinct."""

    tokens: Ids
    amounts: Floats

    @staticmethod
    def of(amounts: Mapping[int, float]) -> "Edit":
        return Edit(np.fromiter(amounts, np.int64), np.fromiter(amounts.values(), np.float32))


@dataclass(frozen=True, slots=True)
class Draw:
    """How one row of logits becomes a token. Ids past the row's end are ignored."""

    sampling: Sampling = field(default_factory=Sampling)
    key: int = 0  # 64 bits, for the noise
    bias: Edit | None = None
    repeated: Ids | None = None  # the repetition penalty applies once to each
    penalty: Edit | None = None
    banned: Edit | None = None  # by minus infinity
    forbidden: NDArray[np.bool_] | None = None  # for each token, by a grammar

    @property
    def edits(self) -> bool:
        """Whether anything comes before the temperature."""
        edits = (self.bias, self.repeated, self.penalty, self.banned, self.forbidden)
        return any(edit is not None for edit in edits)


GREEDY = Draw()


class Sampler:
    """The draws of one sequence, at its end or after guessed tokens."""

    def __init__(self, sampling: Sampling, seed: int, choice: int, prompt: Sequence[int]) -> None:
        self.sampling = sampling
        self._identity = (seed % 2**64, choice)
        self._position = len(prompt)
        self._bias = Edit.of(sampling.logit_bias) if sampling.logit_bias else None
        self._seen = np.unique(np.array(prompt, np.int64))
        self._counts = Counter[int]()
        self._recent = deque(prompt, sampling.penalty_window)
        self._bans = None if sampling.bans == NO_BANS else BanTracker(sampling.bans, prompt)

    def append(self, token: int) -> None:
        self._position += 1
        self._recent.append(token)
        if self._bans:
            self._bans.append(token)
        self._counts[token] += 1
        if self._counts[token] == 1:
            self._seen = np.append(self._seen, token)

    def draw(self, guessed: Sequence[int] = (), stream: int = 0) -> Draw:
        """The draw that follows `guessed`. Each stream has noise of its own; 0 is the target's."""
        sampling = self.sampling
        repeated = penalty = banned = None
        if sampling.repetition_penalty != 1:
            repeated = self._repeated(guessed)
        if sampling.presence_penalty or sampling.frequency_penalty:
            times = Edit.of(self._counted(guessed))
            amounts = -sampling.presence_penalty - sampling.frequency_penalty * times.amounts
            penalty = Edit(times.tokens, amounts)
        if self._bans:
            banned = Edit.of(dict.fromkeys(self._bans.after(guessed), -np.inf))
        key = self._key(len(guessed), stream)
        return Draw(sampling, key, self._bias, repeated, penalty, banned)

    def uniform(self, stream: int) -> float:
        """A number in [0, 1) for the next position."""
        return (self._key(0, stream) >> 11) / 2**53

    def _repeated(self, guessed: Sequence[int]) -> Ids:
        if self.sampling.penalty_window:
            return np.array(self._window(guessed), np.int64)
        return np.append(self._seen, np.array(guessed, np.int64))

    def _counted(self, guessed: Sequence[int]) -> Counter[int]:
        if self.sampling.penalty_window:
            return Counter(self._window(guessed))
        counts = self._counts.copy()
        counts.update(guessed)
        return counts

    def _window(self, guessed: Sequence[int]) -> list[int]:
        return [*self._recent, *guessed][-self.sampling.penalty_window :]

    def _key(self, ahead: int, stream: int) -> int:
        packed = struct.pack("<4Q", *self._identity, self._position + ahead, stream)
        return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")
