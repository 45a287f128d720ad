"""Who drafts, how far, and what is verified.

There is one rule: an action is taken while the tokens that it should gain are worth more than its
time. The actions are a row of the target's pass, a drafter's step, a slot of a block, and a draft's
catching up on the text. A drafter that does not pay gets a fixed share of the time to try again.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from statistics import median
from weakref import WeakKeyDictionary

from foretell.core import tuning
from foretell.core.protocols import Logits
from foretell.drafters.block import BlockDrafter
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import ModelDrafter
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.prices import Prices
from foretell.engine.records import BlockRecord, Record

Trees = Sequence[Proposal]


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
                self._records[drafter] = _new_record(drafter, prices)
            record, trees = self._records[drafter], [t for t in drafting if drafter in drafting[t]]
            if floor < tuning.HIGHEST_FLOOR:  # or even a good drafter would not pay
                record.spare += tuning.RETRY_SHARE * len(trees) / prices.rate
            if isinstance(drafter, ModelDrafter):
                models[drafter] = _catch_up(drafter, record, trees, floor, prices)
                if isinstance(drafter, BlockDrafter) and isinstance(record, BlockRecord):
                    _run_block(drafter, record, models[drafter], floor, prices)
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
                record.learn(proposal, drafter.sources)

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


def _new_record(drafter: Drafter, prices: Prices) -> Record:
    costs = prices.costs.scaled(drafter.draft.size if isinstance(drafter, ModelDrafter) else 0.0)
    return BlockRecord(costs, drafter.slots) if isinstance(drafter, BlockDrafter) else Record(costs)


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
    if isinstance(record, BlockRecord):
        worths, curve = _weigh_slots(record, len(trees), floor, prices)
        count = _best_count(worths, curve)
        gained = sum(worths[:count])
        saving = (gained - curve[count]) / (len(trees) + gained) / prices.rate
    else:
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


def _weigh_slots(
    record: BlockRecord, blocks: int, floor: float, prices: Prices
) -> tuple[list[float], list[float]]:
    """For so many blocks together: each slot's worth, and the prices of 0, 1, 2... slots."""
    worths = [blocks * worth for worth in record.slot_worths(floor)]
    passes = prices.of_rows(record.costs, blocks, blocks * (len(worths) - 1))[::blocks]
    growing = median(record.rounds) * prices.rate
    return worths, [0.0, *(price + growing for price in passes)]


def _run_block(
    drafter: BlockDrafter, record: BlockRecord, trees: Trees, floor: float, prices: Prices
) -> None:
    """Runs the slots that repay their time, if any do, and one more to see whether that would."""
    if not (trees := [tree for tree in trees if drafter.can_run(tree)]):
        return
    if not drafter.fixed:
        worths, curve = _weigh_slots(record, len(trees), floor, prices)
        if count := _best_count(worths, curve):
            record.slots, record.spare = min(count + 1, drafter.slots), 0.0
        elif record.spare * prices.rate >= curve[-1]:
            record.slots, record.spare = drafter.slots, record.spare - curve[-1] / prices.rate
        else:
            return
    start, lengths = time.perf_counter(), [drafter.cache(tree.sequence).span for tree in trees]
    record.costs.record(drafter.run(trees, record.slots), lengths, time.perf_counter() - start)
    record.rounds.append(0.0)


def _grow(drafter: BlockDrafter, record: Record, trees: Trees, floor: float) -> bool:
    """Adds a level from the blocks that have been run, which takes no pass."""
    with record.timing():
        grown = [(tree, node) for tree in trees for node in drafter.grow(tree, floor)]
    for tree, node in grown:
        tree.asked.add((drafter.sources, node))
    return bool(grown)


def _step(
    drafter: ModelDrafter, record: Record, trees: Trees, floor: float, prices: Prices
) -> bool:
    """Expands the nodes that repay a step of a draft, if any do."""
    if isinstance(drafter, BlockDrafter):
        return _grow(drafter, record, trees, floor)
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
