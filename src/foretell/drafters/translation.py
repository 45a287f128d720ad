"""A draft with another tokenizer: text goes to it as bytes, and its guesses come back as bytes."""

import codecs
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from foretell.core.errors import ForetellError
from foretell.core.protocols import Logits
from foretell.core.sampling import GREEDY, Draw, Floats
from foretell.core.sequence import Conversation, SequenceState
from foretell.drafters.draft_cache import Path
from foretell.drafters.proposal import Node
from foretell.drafters.views import Forecast, Rows
from foretell.text.vocabulary import Vocabulary

_OPEN_TOKENS = 2  # of the draft, at the end of the text, which what follows may still recut
_MOST_OPEN_BYTES = 256  # past which a tail that cannot be cut is settled whole
_CANDIDATES = 12  # of the draft's next tokens; under noise, the draw is seldom further down
_COMPLETIONS = 4  # of longer tokens in place of the draft's last
_RECUT_TOKENS = 5  # of the target, at the end of a path, which a continuation may cut differently
_LEAST_CHANCE = 0.02  # of a continuation that is worth translating
_LEAST_SAMPLED_CHANCE = 0.002  # since the noise may lift it
_AFTER_A_WHOLE_TOKEN = 0.03  # what is left of such a continuation's chance
_NO_MASS = 1e-9

Masses = defaultdict[Path, defaultdict[int, float]]


def translate_prompt(
    target: Vocabulary, draft: Vocabulary, tokens: Sequence[int], chat: Conversation | None
) -> tuple[list[int], bytes]:
    """The draft's tokens for a prompt, and any last bytes that make no whole character."""
    tokenizer = draft.tokenizer
    if chat and tokenizer.has_chat_template:
        with suppress(ForetellError):  # the draft's template may refuse a role or a call
            text = tokenizer.render_chat(chat.messages, chat.variables) + chat.begun
            return tokenizer.encode(text, special=False), b""
    known = set(draft.controls.values())
    shared = {t: text.encode() for t, text in target.controls.items() if text in known}
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(b"".join(shared.get(t) or target.piece(t) for t in tokens))
    start = tokenizer.inner.bos_token
    own_start = not (start and text.startswith(start))
    return tokenizer.encode(text, special=own_start), decoder.getstate()[0]


class Translation:
    """The two vocabularies and the tables between them, shared by all sequences."""

    def __init__(
        self,
        target: Vocabulary,
        draft: Vocabulary,
        draft_size: int,
        draft_ends: frozenset[int],
        host_logits: Callable[[Floats], Logits],
    ) -> None:
        self.target, self.draft, self.draft_ends = target, draft, draft_ends
        self.host_logits = host_logits
        self._draft_size = draft_size
        # The target can stop inside only such a token of the draft as it cuts up itself.
        own = (
            p for p, token in draft.tokens.items() if p not in target.tokens and token < draft_size
        )
        self._cut_pieces = sorted(own)
        self._cut_tokens = np.array([draft.tokens[piece] for piece in self._cut_pieces], np.int64)
        self.recut = lru_cache(1 << 14)(self._recut)

    def not_completing(self, piece: bytes) -> NDArray[np.bool_] | None:
        """A mask of all but the draft's longer tokens that begin so. None if there are none."""
        begin = bisect_right(self._cut_pieces, piece)
        end = bisect_left(self._cut_pieces, piece + b"\xff\xff", begin)
        if begin == end:
            return None
        mask = np.ones(self._draft_size, np.bool_)
        mask[self._cut_tokens[begin:end]] = False
        return mask

    def _recut(self, tail: Path, text: bytes, scope: Hashable) -> tuple[int, Path]:
        """The target's tokens once `text` follows `tail`: how many of the tail's it would cut
        differently, and the tokens from there on. `scope` only keys the cache."""
        written = self.target.text(tail)
        if tuple(self.target.encode(written)) != tail:  # then the tokenizer says nothing of it
            return 0, tuple(self.target.encode(text))
        tokens = self.target.encode(written + text)
        pairs = enumerate(zip(tail, tokens, strict=False))
        kept = next((at for at, (old, new) in pairs if old != new), len(tail))
        return len(tail) - kept, tuple(tokens[kept:])


class Translated:
    """One sequence's View. Only its tail is ever tokenized again, so a round's work is bounded."""

    def __init__(self, translation: Translation, sequence: SequenceState) -> None:
        self._translation = translation
        self._sequence = sequence
        self._draft = translation.draft
        self._read = sequence.prompt_length  # of the target's tokens
        self._fresh, self._tail = translate_prompt(
            translation.target, self._draft, sequence.tokens[: self._read], sequence.chat
        )
        for _ in range(_OPEN_TOKENS):
            if self._fresh and self._draft.piece(self._fresh[-1]):
                self._tail = self._draft.piece(self._fresh.pop()) + self._tail
        self._paths: dict[Node, Path] = {}
        # In this round: for a path of the target's tokens, the draft's chance of that path
        # followed by each token.
        self._masses: Masses = defaultdict(lambda: defaultdict(float))

    def settle(self) -> list[int]:
        self._paths.clear()
        self._masses.clear()
        self._tail += self._translation.target.text(self._sequence.tokens[self._read :])
        self._read = len(self._sequence.tokens)
        tokens, starts = self._draft.encode_with_starts(self._tail)
        cut = starts[-_OPEN_TOKENS] if len(tokens) > _OPEN_TOKENS else 0
        if len(self._tail) - cut > _MOST_OPEN_BYTES:
            cut = len(self._tail)
        settled = self._fresh + tokens[: bisect_left(starts, cut)]
        self._fresh, self._tail = [], self._tail[cut:]
        return settled

    def path(self, node: Node) -> Path:
        if node not in self._paths:
            self._paths[node] = tuple(
                self._draft.encode(self._tail + self._translation.target.text(node.path))
            )
        return self._paths[node]

    def forecast(self, nodes: Sequence[Node], rows: Rows) -> Forecast:
        changed: set[Path] = set()
        for node in nodes:
            changed |= self._expand(node, rows)
        paths = sorted(changed, key=lambda path: (len(path), path))
        values = np.full((len(paths), self._sequence.vocab_size), -np.inf, np.float32)
        for row, path in zip(values, paths, strict=True):
            for token, mass in self._masses[path].items():
                if mass > 0 and token < len(row):
                    row[token] = math.log(mass)
        return Forecast(paths, self._translation.host_logits(values), range(len(paths)))

    def _expand(self, node: Node, rows: Rows) -> set[Path]:
        """Shares out a node's mass among its continuations. Returns the paths that this changed.

        A guess may have been only the start of one of the target's tokens. A continuation then
        takes its share away from that guess, to another branch.
        """
        path, masses = node.path, self._masses
        own = masses[path[:-1]].get(node.token, 0.0) - sum(masses[path].values()) if path else 1.0
        guessed_here = own > _NO_MASS  # or it is another drafter's, or inside a longer guess
        sampled = self._sequence.sampler.sampling.temperature
        least = _LEAST_SAMPLED_CHANCE if sampled else _LEAST_CHANCE
        continuations = [c for c in self._continuations(self.path(node), rows) if c[1] > least]
        unit = max(own, _NO_MASS) / (sum(chance for _, chance, _ in continuations) or 1)
        changed = {path}
        for text, chance, completes in continuations:
            for recut, tokens, share in self._in_target_tokens(path, text):
                if recut and (completes or not guessed_here):  # the parent has counted those
                    continue
                kept = path[: len(path) - recut]
                for route, sign in ((path, -1), ((*kept, *tokens), 1)):
                    for depth in range(len(kept), len(route)):
                        masses[route[:depth]][route[depth]] += sign * unit * chance * share
                        changed.add(route[:depth])
        return changed

    def _in_target_tokens(self, path: Path, text: bytes | None) -> list[tuple[int, Path, float]]:
        """Ways to put text after a path: the tokens taken back, the new ones, and a weight."""
        if text is None:
            return [(0, (end,), 1.0) for end in self._sequence.ends]
        tail = (self._sequence.tokens[-1], *path)[-_RECUT_TOKENS:]
        recut, tokens = self._translation.recut(tail, text, self._sequence.scope)
        if recut <= len(path):
            return [(recut, tokens, 1.0)]
        # The target chose its last token whole, so text that would have joined it is unlikely.
        return [(0, tuple(self._translation.target.encode(text)), _AFTER_A_WHOLE_TOKEN)]

    def _continuations(self, path: Path, rows: Rows) -> Iterator[tuple[bytes | None, float, bool]]:
        """The likeliest next bytes, or None for the end of the turn; their relative chances; and
        whether they come from a longer token in place of the path's last."""
        logits, row = rows[path]
        tokens = logits.rank([row], [GREEDY], _CANDIDATES)[0].tokens
        for token, logprob in zip(tokens, logits.logprobs(row, tokens), strict=True):
            if token in self._translation.draft_ends:
                yield None, math.exp(logprob), False
            elif piece := self._draft.piece(token):
                yield piece, math.exp(logprob), False

        last = self._draft.piece(path[-1])
        mask = self._translation.not_completing(last) if last and path[:-1] in rows else None
        if mask is not None:
            logits, row = rows[path[:-1]]
            tokens = logits.rank([row], [Draw(forbidden=mask)], _COMPLETIONS)[0].tokens
            own, *logprobs = logits.logprobs(row, [path[-1], *tokens])
            if own == -math.inf:  # it was not on the shortlist, so there is nothing to compare with
                return
            for token, logprob in zip(tokens, logprobs, strict=True):
                # The cap only keeps the number finite.
                yield self._draft.piece(token)[len(last) :], math.exp(min(logprob - own, 30)), True
