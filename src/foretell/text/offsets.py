"""Where each token starts in a text, in characters."""

from collections.abc import Sequence

from foretell.text.vocabulary import Vocabulary


def _characters(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)


class Offsets:
    """For an output, in which control tokens take no room."""

    def __init__(self, vocabulary: Vocabulary, start: int) -> None:
        self._vocabulary = vocabulary
        self._at = start

    def next(self, token: int) -> int:
        start = self._at
        self._at += _characters(self._vocabulary.piece(token))
        return start


def offsets_in(text: str, prompt: str | Sequence[int], vocabulary: Vocabulary) -> list[int]:
    """For a prompt that was given as this text, or as tokens that decode to it."""
    if isinstance(prompt, str):
        spans = vocabulary.tokenizer.inner.backend_tokenizer.encode(text).offsets
        # Some tokenizers leave a token's leading space out of its span.
        ends = [0, *(end for _, end in spans)]
        return [
            min(start, end) if stop else end
            for (start, stop), end in zip(spans, ends, strict=False)
        ]
    offsets, at = [], 0
    for token in prompt:
        offsets.append(at)
        piece = vocabulary.spelled(token)
        is_stripped = piece.startswith(b" ") and not text.startswith(" ", at)
        at += _characters(piece) - is_stripped
    return offsets
