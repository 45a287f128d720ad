"""What the target's passes cost, and what time is worth, as measured so far."""

from collections.abc import Sequence

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.drafters.drafter import Drafter
from foretell.engine.generation import Generation


def prefill_row_seconds(costs: CostModel) -> float:
    rows = max(tuning.CHUNK_ROWS[1], min(costs.most_rows, tuning.CHUNK_ROWS[-1]))
    return costs.seconds(rows, [0]) / rows


def _chunk_seconds(pass_seconds: float) -> float:
    return max(tuning.CHUNK_SECONDS, tuning.CHUNK_PASSES * pass_seconds)


class Prices:
    """Each round calls `begin`, then `record_pass` and `record_round`."""

    def __init__(self) -> None:
        self.costs = CostModel()
        self.round = 0
        self._speedups: dict[int, float] = {}  # recently, over plain decoding, by batch size
        self._answer_tokens = float(tuning.TOKENS_AHEAD)  # in recent answers
        self.begin(1, [0], 1)

    def begin(self, rows: int, cache_lengths: Sequence[int], running: int) -> None:
        """A round that has `rows` before any draft, over caches of these lengths. `running` also
        counts the generations whose prompts wait for their turn."""
        self._running = running
        self.round += 1
        self.rows = rows
        self.cache_lengths = cache_lengths
        self.row_seconds = 0.0  # what each drafted row added to the pass
        self._set_prices()

    @property
    def chunk_seconds(self) -> float:
        return _chunk_seconds(self.pass_seconds)

    def prefill_rows(self, cache_length: int) -> int:
        """The size of the next chunk of prompt."""
        sizes = tuning.CHUNK_ROWS
        if self.costs.most_rows < sizes[0]:
            # One row and then a few show what a pass and a row cost, before any draft is priced.
            return sizes[1] if self.costs.most_rows else 1
        seconds = self.costs.curve(1, sizes[-1], [cache_length])
        limit = _chunk_seconds(seconds[0])
        return max((size for size in sizes if seconds[size - 1] <= limit), default=sizes[0])

    def balance(self, generation: Generation, drafter: Drafter) -> float:
        """Seconds that a drafter may still lose in this request."""
        if drafter.fixed:
            return float("inf")
        sequence, account = generation.sequence, generation.accounts[drafter]
        written = len(sequence.tokens) - sequence.prompt_length
        expected = min(self._answer_tokens, generation.request.max_tokens)
        tokens = min(max(written, expected), written + tuning.TOKENS_AHEAD)
        prefill = (
            generation.accounts.prefill_seconds
            + generation.prefill_left * self._prefill_row_seconds
        )
        plain = prefill + tokens * self.pass_seconds
        return account.allowance * plain + account.credit * self.pass_seconds + account.seconds

    def record_pass(self, drafted: int, seconds: float) -> None:
        """Drafters are charged the row price that was expected, so a slow pass costs them none."""
        curve = self.costs.curve(self.rows, drafted, self.cache_lengths)
        self.row_seconds = float(curve[-1] - curve[0]) / max(1, drafted)
        self.costs.record(self.rows + drafted, self.cache_lengths, seconds)
        self._set_prices()

    def record_round(self, expected_tokens: float, seconds: float) -> None:
        """Updates the rate, after a round with no prefill. Expected tokens are used because they
        are far less noisy than accepted ones."""
        batch = len(self.cache_lengths)
        speedup = self._speedups.get(batch, 1.0)
        passes = seconds / self.costs.seconds(batch, self.cache_lengths)
        error = (expected_tokens / batch - speedup * passes) / max(1.0, passes)
        self._speedups[batch] = max(1.0, speedup + error / tuning.MEMORY_ROUNDS)

    def record_answer(self, tokens: int) -> None:
        self._answer_tokens += (tokens - self._answer_tokens) / tuning.MEMORY_ANSWERS

    def _set_prices(self) -> None:
        batch = self._running
        self.pass_seconds = self.costs.seconds(batch, self.cache_lengths) / batch  # for each token
        self.rate = self._speedups.get(batch, 1.0) / self.pass_seconds  # tokens a second
        self._prefill_row_seconds = prefill_row_seconds(self.costs)
