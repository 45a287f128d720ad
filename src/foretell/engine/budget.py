"""How many rows each pass gets, for the most tokens a second."""

from collections.abc import Sequence

from foretell.core.costs import CostModel
from foretell.drafters.drafter import Prices
from foretell.drafters.proposal import MOST_ROWS, Node, Proposal

_LEAST_CHANCE = 0.015
_EXPLORE_EVERY = 12  # winning rounds; rows are then half price, so a wrong cost is corrected
_CHUNK_SECONDS = 0.5  # bounds the wait of other requests, and of Ctrl-C
_CHUNK_PASSES = 3  # or this many one-row passes, lest a slow model spend its time rereading weights
_LEAST_CHUNK, _MOST_CHUNK = 12, 192


class Budget:
    """A row is worth its chance of being accepted, and time is worth the recent tokens a second."""

    def __init__(self, *, takes_trees: bool) -> None:
        self._takes_trees = takes_trees
        self._costs = CostModel()
        self._winning_rounds = 1
        self._speedups: dict[int, float] = {}  # recently, over plain decoding, by batch size
        self._most_rows = (
            2  # to draft; it grows with use, so no tree goes far past what is measured
        )
        self._row_price = 0.0  # in tokens, of one more row in a tree of the recent size

    def prompt_rows(self, context: int) -> int:
        """The size of the next chunk of prompt."""
        if self._costs.most_rows < _LEAST_CHUNK:
            # One row and then a few show what a pass and a row cost, before any draft is priced.
            return 2 * _LEAST_CHUNK if self._costs.most_rows else 1
        seconds = self._costs.curve(1, _MOST_CHUNK - 1, [context])
        rows = int((seconds <= max(_CHUNK_SECONDS, _CHUNK_PASSES * seconds[0])).sum())
        return max(_LEAST_CHUNK, rows - rows % _LEAST_CHUNK)

    def prices(self, rows: int, contexts: Sequence[int]) -> Prices:
        """For a pass that has `rows` before any draft."""
        seconds = self._costs.curve(rows, 64, contexts).tolist()
        rate = self._speedups.get(len(contexts), 1.0) * len(contexts) / seconds[0]
        next_row = self._row_rate(rate) * (seconds[4] - seconds[0]) / 4
        return Prices(
            rate=rate,
            floor=max(_LEAST_CHANCE, next_row, 0.6 * self._row_price),
            pass_seconds=seconds[0] / len(contexts),
            row_seconds=(seconds[64] - seconds[0]) / 64,
        )

    def select(
        self, proposals: Sequence[Proposal], rows: int, contexts: Sequence[int], prices: Prices
    ) -> set[Node]:
        """The nodes to verify. Each one's parent is among them, or is a root."""
        nodes = [node for proposal in proposals for node in self._candidates(proposal)]
        required = [node for node in nodes if node.required]
        optional = [node for node in nodes if not node.required and node.chance > _LEAST_CHANCE]
        optional.sort(key=lambda node: -node.chance)  # stable, so a parent precedes its child
        chances = [node.chance for node in optional[: self._most_rows]]
        rate = self._row_rate(prices.rate)
        count, _ = self._costs.best_count(rows + len(required), contexts, chances, rate)
        edge = self._costs.curve(rows + len(required) + max(0, count - 1), 3, contexts)
        self._row_price += 0.3 * (prices.rate * float(edge[3] - edge[0]) / 3 - self._row_price)
        self._most_rows = min(MOST_ROWS, max(self._most_rows, 1 + 3 * count // 2))
        return {*required, *optional[:count]}

    def record_pass(
        self, rows: int, drafted: int, contexts: Sequence[int], seconds: float
    ) -> float:
        """Returns the seconds that each drafted row is now thought to have cost."""
        self._costs.record(rows + drafted, contexts, seconds)
        curve = self._costs.curve(rows, drafted, contexts)
        return float(curve[-1] - curve[0]) / max(1, drafted)

    def record_round(self, expected_tokens: float, contexts: Sequence[int], seconds: float) -> None:
        """For rounds without prompts. Expected tokens are far less noisy than real ones."""
        batch = len(contexts)
        speedup = self._speedups.get(batch, 1.0)
        passes = seconds / self._costs.seconds(batch, contexts)
        step = (expected_tokens / batch - speedup * passes) / max(1.0, passes)
        self._speedups[batch] = max(1.0, speedup + 0.15 * step)
        self._winning_rounds = self._winning_rounds + 1 if speedup > 1.15 else 1

    def _row_rate(self, rate: float) -> float:
        return rate if self._winning_rounds % _EXPLORE_EVERY else rate / 2

    def _candidates(self, proposal: Proposal) -> list[Node]:
        if self._takes_trees:
            return proposal.nodes[1:]
        chain = [proposal.root]
        while children := chain[-1].children:
            sampled = chain[-1].sampled
            best = max(children.values(), key=lambda node: (node.required, node.chance))
            chain.append(children.get(sampled.token, best) if sampled else best)
        return chain[1:]
