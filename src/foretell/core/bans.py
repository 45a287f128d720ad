"""Tokens that a model's generation config rules out, as transformers defines it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Bans:
    sequences: frozenset[tuple[int, ...]] = frozenset()  # none may be completed
    first: frozenset[int] = frozenset()  # none may begin the output
    repeated_ngram: int = 0  # no run of so many tokens may occur twice, the prompt included


NO_BANS = Bans()


class BanTracker:
    """The bans of one sequence, at its end or after guessed tokens."""

    def __init__(self, bans: Bans, prompt: Sequence[int]) -> None:
        self._bans = bans
        self._prompt_length = len(prompt)
        self._tokens: list[int] = []
        self._endings = defaultdict[tuple[int, ...], set[int]](set)  # by the tokens before them
        for *start, last in bans.sequences:
            self._endings[tuple(start)].add(last)
        self._lengths = {len(start) for start in self._endings}
        if bans.repeated_ngram:
            self._lengths.add(bans.repeated_ngram - 1)
        for token in prompt:
            self.append(token)

    def append(self, token: int) -> None:
        self._tokens.append(token)
        if 0 < (size := self._bans.repeated_ngram) <= len(self._tokens):
            self._endings[tuple(self._tokens[-size:-1])].add(token)

    def after(self, guessed: Sequence[int]) -> set[int]:
        """The tokens that may not follow."""
        kept = max(self._lengths, default=0)
        tail = (*self._tokens[max(0, len(self._tokens) - kept) :], *guessed)
        at_start = len(self._tokens) == self._prompt_length and not guessed
        banned = set(self._bans.first if at_start else ())
        for length in self._lengths:
            if length <= len(tail):
                banned |= self._endings.get(tail[len(tail) - length :], set())
        if size := self._bans.repeated_ngram:  # runs that end in a guess are in no index
            runs = (tail[at : at + size] for at in range(len(tail) - size + 1))
            banned |= {run[-1] for run in runs if run[:-1] == tail[len(tail) - size + 1 :]}
        return banned
