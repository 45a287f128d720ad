"""What time is worth in tokens, from what the target's passes and rounds have taken so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.core.sequence import SequenceState


@dataclass(frozen=True)
class Prices:
    """For one round, which has `rows` before any draft, over caches of `cache_lengths`."""

    rate: float  # tokens a second
    costs: CostModel  # of the target
    rows: int
    cache_lengths: Sequence[int]
    answer_tokens: float  # the length of recent answers

    def of_rows(self, costs: CostModel, rows: int, more: int) -> list[float]:
        """The tokens that a pass's time is worth, for `rows`, `rows` + 1, ... `rows` + `more`."""
        prices: list[float] = (self.rate * costs.curve(rows, more, self.cache_lengths)).tolist()
        return prices

    def tokens_ahead(self, sequence: SequenceState) -> float:
        """An answer that has outlasted the recent ones is taken to be half done."""
        written = len(sequence.tokens) - sequence.prompt_length
        return min(max(self.answer_tokens, written), sequence.limit - len(sequence.tokens) - 1)


class Meter:
    def __init__(self) -> None:
        self.costs = CostModel()
        self._speedups: dict[int, float] = {}  # recently, over plain decoding, by batch size
        self._answer_tokens = tuning.ANSWER_TOKENS

    def prices(self, rows: int, cache_lengths: Sequence[int], running: int) -> Prices:
        """`running` also counts the generations whose prompts wait for their turn."""
        plain = running / self.costs.seconds(running, cache_lengths)
        rate = self._speedups.get(running, 1.0) * plain
        return Prices(rate, self.costs, rows, cache_lengths, self._answer_tokens)

    def record_round(self, cache_lengths: Sequence[int], tokens: float, seconds: float) -> None:
        """One with no prefill. `tokens` are the expected ones: accepted ones are far noisier."""
        batch = len(cache_lengths)
        speedup = self._speedups.get(batch, 1.0)
        passes = seconds / self.costs.seconds(batch, cache_lengths)
        error = (tokens / batch - speedup * passes) / max(1.0, passes)
        self._speedups[batch] = max(1.0, speedup + error / tuning.MEMORY_ROUNDS)

    def record_answer(self, tokens: int) -> None:
        self._answer_tokens += (tokens - self._answer_tokens) / tuning.MEMORY_ANSWERS
