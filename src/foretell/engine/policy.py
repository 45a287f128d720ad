"""Who drafts, how far, and what is verified.

There is one rule: a row of the target's pass, a step of a draft model or its reading of the prompt
is taken when the tokens that it should gain are worth its measured time at the current rate. Since
expectations can be wrong, a drafter is also asked only while its account can pay.
"""

import sys
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from foretell.core import tuning
from foretell.core.costs import CostModel
from foretell.core.protocols import Logits
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.accounts import Account
from foretell.engine.generation import Generation

Drafting = dict[Proposal, Generation]


def _best_count(worths: Sequence[float], prices: Sequence[float]) -> int:
    """The rule: how many to take, where the first n cost `prices[n]` tokens."""
    best, most_profit, gained = 0, -prices[0], 0.0
    for count, (worth, price) in enumerate(zip(worths, prices[1:], strict=False), 1):
        gained += worth
        if gained - price > most_profit:
            best, most_profit = count, gained - price
    return best


def _required(proposal: Proposal) -> set[Node]:
    return {node for chain in proposal.required.values() for node in chain}


@dataclass
class _DraftTimings:
    costs: CostModel
    last_round: int  # in which it ran


class Policy:
    """Each round calls `begin`, then `draft`, `record_pass`, `observe` and `record_round`."""

    def __init__(self, *, takes_trees: bool) -> None:
        self._takes_trees = takes_trees
        self._costs = CostModel()
        self._drafts = WeakKeyDictionary[LoadedDraft, _DraftTimings]()
        self._speedups: dict[int, float] = {}  # recently, over plain decoding, by batch size
        self._answer_tokens = float(tuning.TOKENS_AHEAD)  # in recent answers
        self._round = 0
        self.begin(1, [0])

    def prompt_rows(self, context: int) -> int:
        """The size of the next chunk of prompt."""
        sizes = tuning.CHUNK_ROWS
        if self._costs.most_rows < sizes[0]:
            # One row and then a few show what a pass and a row cost, before any draft is priced.
            return sizes[1] if self._costs.most_rows else 1
        seconds = self._costs.curve(1, sizes[-1], [context])
        limit = max(tuning.CHUNK_SECONDS, tuning.CHUNK_PASSES * seconds[0])
        return max((size for size in sizes if seconds[size - 1] <= limit), default=sizes[0])

    def begin(self, rows: int, contexts: Sequence[int]) -> None:
        """A round that has `rows` before any draft, over caches of these lengths."""
        self._round += 1
        self._rows, self._contexts = rows, contexts
        self._row_seconds = 0.0  # what each drafted row added to the pass
        self._set_prices()

    def draft(self, drafting: Drafting) -> set[Node]:
        """Grows the proposals, and returns the nodes to verify. Each one's parent is among them."""
        if not drafting:
            return set()
        drafters = dict.fromkeys(drafter for each in drafting.values() for drafter in each.drafters)
        models = [drafter for drafter in drafters if isinstance(drafter, ModelDrafter)]
        floor = self._select(drafting)[1]
        while True:
            for proposal, generation in drafting.items():
                for drafter in generation.drafters:
                    if drafter not in models and self._balance(generation, drafter) > 0:
                        with self._charged(generation.accounts[drafter]):
                            drafter.extend(proposal, floor)
            chosen, floor = self._select(drafting)
            if not any(self._step(model, drafting, floor) for model in models):
                return chosen

    def read(self, generation: Generation, count: int) -> None:
        """The target has run the next `count` tokens of a prompt. Drafts keep pace."""
        context, left = generation.context, generation.unread - count
        for drafter in generation.drafters:
            drafter.read(context, context.prompt_length - left)
            if isinstance(drafter, ModelDrafter) and self._fit_window(generation, drafter):
                cache = drafter.cache(context)
                due = cache.lag - cache.span * left // context.prompt_length
                if left:  # a small model's rows are cheapest in large chunks
                    due -= due % tuning.CHUNK_ROWS[-1]
                self._prefill(generation, drafter, cache.lag - due)

    def record_pass(self, drafted: int, seconds: float) -> None:
        """Drafters pay the price at which their rows were chosen: a surprise is not their fault."""
        curve = self._costs.curve(self._rows, drafted, self._contexts)
        self._row_seconds = float(curve[-1] - curve[0]) / max(1, drafted)
        self._costs.record(self._rows + drafted, self._contexts, seconds)
        self._set_prices()

    def observe(self, generation: Generation, proposal: Proposal, logits: Logits) -> None:
        if generation.finish_reason:
            written = len(generation.context.tokens) - generation.context.prompt_length
            self._answer_tokens += (written - self._answer_tokens) / tuning.MEMORY_ANSWERS
        proposal.learn()
        generation.accounts.settle(proposal, self._pass_seconds, self._row_seconds)
        for drafter, account in generation.accounts.items():
            with self._charged(account):
                drafter.observe(proposal, logits)

    def record_round(self, expected_tokens: float, seconds: float) -> None:
        """For rounds without prompts. Expected tokens are far less noisy than real ones."""
        batch = len(self._contexts)
        speedup = self._speedups.get(batch, 1.0)
        passes = seconds / self._costs.seconds(batch, self._contexts)
        error = (expected_tokens / batch - speedup * passes) / max(1.0, passes)
        self._speedups[batch] = max(1.0, speedup + error / tuning.MEMORY_ROUNDS)

    def _set_prices(self) -> None:
        batch = len(self._contexts)
        self._pass_seconds = self._costs.seconds(batch, self._contexts) / batch  # for each token
        self._rate = self._speedups.get(batch, 1.0) / self._pass_seconds  # tokens a second
        self._prompt_row_seconds = _prefill_row_seconds(self._costs)

    def _select(self, drafting: Drafting) -> tuple[set[Node], float]:
        """The rows worth their time, and the chance for which one more would be."""
        nodes = [node for proposal in drafting for node in self._candidates(proposal)]
        required = set(nodes).intersection(node for each in drafting for node in _required(each))
        optional = [n for n in nodes if n.chance > tuning.LEAST_CHANCE and n not in required]
        optional.sort(key=lambda node: -node.chance)  # stable, so a parent precedes its child
        # No tree goes far past the sizes that have been timed.
        most = min(len(optional), tuning.MOST_ROWS, 2 * self._costs.most_rows)
        more = tuning.PRICED_ROWS
        curve = self._costs.curve(self._rows + len(required), most + more, self._contexts)
        prices = (self._rate * curve).tolist()
        affordable = bisect_right(prices, prices[0] + self._rate * self._funds(drafting)) - 1
        count = _best_count([node.chance for node in optional[: min(most, affordable)]], prices)
        floor = (prices[count + more] - prices[count]) / more
        return {*required, *optional[:count]}, max(floor, tuning.LEAST_CHANCE)

    def _candidates(self, proposal: Proposal) -> list[Node]:
        if self._takes_trees:
            return proposal.nodes[1:]
        chain, required = [proposal.root], _required(proposal)
        while children := chain[-1].children:
            sampled = chain[-1].sampled
            best = max(children.values(), key=lambda node: (node in required, node.chance))
            chain.append(children.get(sampled.token, best) if sampled else best)
        return chain[1:]

    def _step(self, drafter: ModelDrafter, drafting: Drafting, floor: float) -> bool:
        """Takes the draft's best step, if that is worth its time."""
        openings = [
            (proposal, node)
            for proposal, generation in drafting.items()
            if drafter in generation.accounts and self._fit_window(generation, drafter)
            for node in drafter.frontier(proposal, floor)
        ]
        openings.sort(key=lambda opening: -opening[1].chance)  # so parents come first
        if openings and not drafter.fixed:
            worths = [tuning.HIT_RATE * node.unguessed for _, node in openings[: tuning.MOST_ROWS]]
            curve = self._draft_costs(drafter).curve(1, len(worths) - 1, self._contexts)
            del openings[_best_count(worths, [0.0, *(self._rate * curve).tolist()]) :]
        work: dict[Proposal, list[Node]] = {}
        for proposal, node in openings:
            work.setdefault(proposal, []).append(node)
        if not work:
            return False
        for proposal in work:
            self._prefill(drafting[proposal], drafter, tuning.CHUNK_ROWS[0])
        start = time.perf_counter()
        rows = drafter.step(work)
        self._record(drafter, [drafting[proposal] for proposal in work], rows, start)
        return True

    def _fit_window(self, generation: Generation, drafter: ModelDrafter) -> bool:
        """Settles how much of the text a draft reads. False if it cannot afford to go on."""
        affordable = self._affordable_tokens(generation, drafter)
        if affordable < 0:
            return False
        cache, most = drafter.cache(generation.context), drafter.draft.model.context
        if cache.drafting:
            return True
        span = min(cache.length, most // 2, int(tuning.PREFILL_SHARE * affordable))
        # What has been read is given up only for a lag that is far longer.
        if cache.lag > max(affordable, 2 * (cache.span - cache.lag)) or cache.span >= most:
            if span < min(tuning.LEAST_WINDOW, cache.length, most // 2):
                return False
            cache.restart(span)
        return True

    def _affordable_tokens(self, generation: Generation, drafter: ModelDrafter) -> int:
        """How many a draft may read before its next step. It is negative if no step would pay."""
        if drafter.fixed:
            return sys.maxsize
        context, costs = generation.context, self._draft_costs(drafter)
        step = costs.seconds(1, [0])
        saving = tuning.HIT_RATE * self._pass_seconds - step  # on each token
        at_stake = saving * (context.limit - len(context.tokens) - 1)
        seconds = min(self._balance(generation, drafter) - step, at_stake)
        return int(seconds / _prefill_row_seconds(costs)) if seconds > 0 else -1

    def _prefill(self, generation: Generation, drafter: ModelDrafter, lag: int) -> None:
        """Reads until no more than `lag` tokens are left."""
        cache = drafter.cache(generation.context)
        while (rows := min(tuning.CHUNK_ROWS[-1], cache.lag - lag)) > 0:
            start = time.perf_counter()
            cache.prefill(rows)
            self._record(drafter, [generation], rows, start)

    def _record(
        self, drafter: ModelDrafter, payers: Sequence[Generation], rows: int, start: float
    ) -> None:
        """They pay what the pass is now thought to cost, so a stall is nobody's fault."""
        if rows:
            costs = self._draft_costs(drafter)
            contexts = [drafter.cache(each.context).span for each in payers]
            costs.record(rows, contexts, time.perf_counter() - start)
            self._drafts[drafter.draft].last_round = self._round
            for payer in payers:
                payer.accounts[drafter].seconds -= costs.seconds(rows, contexts) / len(payers)

    def _draft_costs(self, drafter: ModelDrafter) -> CostModel:
        timings = self._drafts.get(drafter.draft)
        if timings is None:
            timings = _DraftTimings(self._costs.scaled(drafter.draft.size), self._round)
        elif self._round - timings.last_round > tuning.STALE_ROUNDS:
            timings = _DraftTimings(timings.costs.scaled(1 / 2), self._round)
        self._drafts[drafter.draft] = timings
        return timings.costs

    def _funds(self, drafting: Drafting) -> float:
        """Seconds that the drafters who have guessed could lose, if every guess were wrong."""
        return sum(
            max(0.0, self._balance(generation, drafter))
            for proposal, generation in drafting.items()
            for drafter in generation.drafters
            if any(
                s in node.votes for node in proposal.root.children.values() for s in drafter.sources
            )
        )

    def _balance(self, generation: Generation, drafter: Drafter) -> float:
        """Seconds that a drafter may still lose in this request."""
        if drafter.fixed:
            return float("inf")
        context, account = generation.context, generation.accounts[drafter]
        written = len(context.tokens) - context.prompt_length
        expected = min(self._answer_tokens, generation.request.max_tokens)
        tokens = min(max(written, expected), written + tuning.TOKENS_AHEAD)
        prefill = generation.tally.prefill_seconds + generation.unread * self._prompt_row_seconds
        plain = prefill + tokens * self._pass_seconds
        return account.allowance * plain + account.credit * self._pass_seconds + account.seconds

    @contextmanager
    def _charged(self, account: Account) -> Iterator[None]:
        """For work in Python. More than a pass of it is a stall."""
        start = time.perf_counter()
        yield
        account.seconds -= min(time.perf_counter() - start, self._pass_seconds)


def _prefill_row_seconds(costs: CostModel) -> float:
    rows = max(tuning.CHUNK_ROWS[1], min(costs.most_rows, tuning.CHUNK_ROWS[-1]))
    return costs.seconds(rows, [0]) / rows
