"""Who drafts, how far, and what is verified.

There is one rule: an action is taken while the tokens that it should gain are worth more than its
time. The actions are a row of the target's pass, a drafter's step, and a draft's catching up on the
text. A drafter that does not pay gets a fixed share of the time to try again.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from statistics import median
from weakref import WeakKeyDictionary

import numpy as np

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.core.protocols import Logits
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import ModelDrafter
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.prices import Prices

Trees = Sequence[Proposal]


class Record:
    """What a drafter has shown on one loaded model. A new one is trusted."""

    def __init__(self, costs: CostModel) -> None:
        # A row for each of its latest best guesses: the chance that it gave, and 1 if it was right.
        self._guesses = np.array(tuning.TRUSTED_GUESSES)
        self.costs = costs  # of its passes, if it has a model
        self.rounds = deque([0.0], 5)  # or the seconds that it took in its last rounds
        self.spare = 0.0  # seconds with which to try again

    def worths(self, chances: Sequence[float], floor: float) -> list[float]:
        """The tokens that guesses below nodes of these chances should gain, less their rows."""
        claimed, right = self._guesses.T[:, None] * np.array(chances)[:, None]
        worths: list[float] = ((right - floor) * (claimed > floor)).mean(1).tolist()
        return worths

    def learn(self, guesses: Sequence[tuple[float, bool]]) -> None:
        if guesses:
            self._guesses = np.concatenate([self._guesses, guesses])[-tuning.MEMORY_GUESSES :]

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.rounds[-1] += time.perf_counter() - start


class Policy:
    def __init__(self, *, takes_trees: bool) -> None:
        self._takes_trees = takes_trees
        self._records = WeakKeyDictionary[Drafter, Record]()

    def draft(self, drafting: Mapping[Proposal, Sequence[Drafter]], prices: Prices) -> set[Node]:
        """Grows the proposals, and returns the nodes to verify. Each one's parent is among them."""
        if not (everyone := [tree for tree, drafters in drafting.items() if drafters]):
            return set()
        floor = self._select(everyone, prices)[1]
        cheap, models = {}, {}
        for drafter in dict.fromkeys(each for own in drafting.values() for each in own):
            if drafter not in self._records:
                size = drafter.draft.size if isinstance(drafter, ModelDrafter) else 0.0
                self._records[drafter] = Record(prices.costs.scaled(size))
            record, trees = self._records[drafter], [t for t in drafting if drafter in drafting[t]]
            if floor < tuning.HIGHEST_FLOOR:  # or even a good drafter would not pay
                record.spare += tuning.RETRY_SHARE * len(trees) / prices.rate
            if isinstance(drafter, ModelDrafter):
                models[drafter] = _catch_up(drafter, record, trees, floor, prices)
            elif _admit(drafter, record, trees, floor, prices):
                cheap[drafter] = trees
        while True:
            for drafter, trees in cheap.items():
                with self._records[drafter].timing():
                    for tree in trees:
                        drafter.extend(tree, floor)
                        tree.asked.add((drafter.sources, tree.root))
            chosen, floor = self._select(everyone, prices)
            if not any(_step(d, self._records[d], own, floor, prices) for d, own in models.items()):
                return chosen

    def observe(self, drafters: Sequence[Drafter], proposal: Proposal, logits: Logits) -> None:
        proposal.learn()
        for drafter in drafters:
            record = self._records.get(drafter)  # none until a sequence has its first token
            with record.timing() if record else nullcontext():
                drafter.observe(proposal, logits)
            if record:
                record.learn([*proposal.best_guesses(drafter.sources)])

    def _select(self, trees: Trees, prices: Prices) -> tuple[set[Node], float]:
        """The rows worth their time, and the floor: the chance for which one more would be."""
        nodes = [n for t in trees for n in (t.nodes[1:] if self._takes_trees else t.best_chain())]
        required = set(nodes).intersection(node for tree in trees for node in tree.required_nodes())
        optional = [n for n in nodes if n.chance > tuning.LEAST_CHANCE and n not in required]
        optional.sort(key=lambda node: -node.chance)  # stable, so a parent precedes its child
        del optional[min(tuning.MOST_ROWS, 2 * prices.costs.most_rows) :]  # far past any timed size
        curve = prices.of_rows(prices.costs, prices.rows + len(required), len(optional) + 1)
        count = _best_count([node.chance for node in optional], curve)
        floor = max(curve[count + 1] - curve[count], tuning.LEAST_CHANCE)
        return {*required, *optional[:count]}, floor


def _best_count(worths: Sequence[float], prices: Sequence[float]) -> int:
    """The count with the most tokens gained, less `prices[count]`."""
    best, most_profit, gained = 0, -prices[0], 0.0
    for count, (worth, price) in enumerate(zip(worths, prices[1:], strict=False), 1):
        gained += worth
        if gained - price > most_profit:
            best, most_profit = count, gained - price
    return best


def _admit(drafter: Drafter, record: Record, trees: Trees, floor: float, prices: Prices) -> bool:
    """Whether a drafter with no model is asked in this round."""
    seconds = median(record.rounds)
    if seconds <= record.spare:
        record.spare -= seconds
    elif not drafter.fixed and len(trees) * record.worths([1], floor)[0] < seconds * prices.rate:
        return False
    record.rounds.append(0.0)
    return True


def _catch_up(
    drafter: ModelDrafter, record: Record, trees: Trees, floor: float, prices: Prices
) -> Trees:
    """Prefills one chunk of what a draft has not read, and returns the trees that it can grow."""
    step = record.costs.seconds(len(trees), [0]) / len(trees)
    saving = record.worths([1], floor)[0] / prices.rate - step  # seconds, on each token
    row = record.costs.seconds(tuning.DRAFT_CHUNK, [0]) / tuning.DRAFT_CHUNK
    ready, has_prefilled = [], False
    for tree in trees:
        # In tokens that it may prefill. A wider window than the least must be repaid many times.
        saved = saving * prices.tokens_ahead(tree.sequence) / row
        earned = min(saved, max(tuning.LEAST_WINDOW, saved / tuning.PAYBACK))
        spare = (record.spare - tuning.TRIAL_STEPS * step) / row
        affordable = None if drafter.fixed else 0 if has_prefilled else max(earned, spare)
        if not (cache := drafter.fit_window(tree.sequence, affordable)):
            continue
        while cache.lag > tuning.RIDING_ROWS and (drafter.fixed or not has_prefilled):
            rows, start = min(tuning.DRAFT_CHUNK, cache.lag - 1), time.perf_counter()
            cache.prefill(rows)
            record.costs.record(rows, [cache.span - cache.lag], time.perf_counter() - start)
            record.spare -= rows * row if spare > earned else 0
            has_prefilled = True
        ready += [tree] * (cache.lag <= tuning.RIDING_ROWS)
    return ready


def _step(
    drafter: ModelDrafter, record: Record, trees: Trees, floor: float, prices: Prices
) -> bool:
    """Expands the nodes that repay a step of a draft, if any do."""
    openings = [(tree, node) for tree in trees for node in drafter.frontier(tree, floor)]
    if not openings:
        return False
    openings.sort(key=lambda opening: -opening[1].chance)  # so parents come first
    is_retry = False
    if not drafter.fixed:
        worths = record.worths([node.chance for _, node in openings[: tuning.MOST_ROWS]], floor)
        curve = prices.of_rows(record.costs, 1, len(worths) - 1)
        count = _best_count(worths, [0.0, *curve])
        at_root = not openings[0][1].path
        is_retry = not count and at_root and record.spare * prices.rate >= curve[0]
        if not (openings := openings[: count + is_retry]):
            return False
    start, lengths = time.perf_counter(), [drafter.cache(tree.sequence).span for tree in trees]
    if rows := drafter.step(openings):
        record.costs.record(rows, lengths, time.perf_counter() - start)
        record.spare = record.spare - record.costs.seconds(rows, lengths) if is_retry else 0.0
    for tree, node in openings:
        tree.asked.add((drafter.sources, node))
    return True
