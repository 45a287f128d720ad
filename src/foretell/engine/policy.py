"""Who drafts, how far, and what is verified.

There is one rule: a row of the target's pass, a step of a draft model or its prefill of the prompt
is taken when the tokens that it should gain are worth its measured time at the current rate. Since
expectations can be wrong, a drafter is also asked only while its account can pay.
"""

import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from foretell.core import tuning
from foretell.core.protocols import Cache, Logits
from foretell.drafters.model import ModelDrafter
from foretell.drafters.proposal import Node, Proposal
from foretell.engine.accounts import Account
from foretell.engine.draft_runner import DraftRunner
from foretell.engine.generation import Generation
from foretell.engine.prices import Prices

Drafting = dict[Proposal, Generation]


def _best_count(worths: Sequence[float], prices: Sequence[float]) -> int:
    """The count with the most tokens gained, less `prices[count]`, its time in tokens."""
    best, most_profit, gained = 0, -prices[0], 0.0
    for count, (worth, price) in enumerate(zip(worths, prices[1:], strict=False), 1):
        gained += worth
        if gained - price > most_profit:
            best, most_profit = count, gained - price
    return best


def _required(proposal: Proposal) -> set[Node]:
    return {node for chain in proposal.required.values() for node in chain}


class Policy:
    def __init__(self, prices: Prices, *, takes_trees: bool) -> None:
        self._prices = prices
        self._takes_trees = takes_trees
        self._runner = DraftRunner(prices)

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
                    if drafter not in models and self._prices.balance(generation, drafter) > 0:
                        with self._charged(generation.accounts[drafter]):
                            drafter.extend(proposal, floor)
            chosen, floor = self._select(drafting)
            if not any(self._step(model, drafting, floor) for model in models):
                return chosen

    def after_prefill(self, generation: Generation, count: int) -> None:
        """The target has run the next `count` tokens of a prompt."""
        sequence, left = generation.sequence, generation.prefill_left - count
        for drafter in generation.drafters:
            drafter.after_prefill(sequence, sequence.prompt_length - left)

    def share_states(
        self, generation: Generation, cache: Cache, logits: Logits, nodes: Sequence[int]
    ) -> None:
        """With trained heads. The target is about to keep these pending nodes."""
        for drafter, account in generation.accounts.items():
            if drafter.taps:
                with self._charged(account):
                    drafter.receive(generation.sequence, cache, logits, nodes)

    def observe(self, generation: Generation, proposal: Proposal, logits: Logits) -> None:
        if generation.finish_reason:
            sequence = generation.sequence
            self._prices.record_answer(len(sequence.tokens) - sequence.prompt_length)
        proposal.learn()
        generation.accounts.settle(proposal, self._prices.pass_seconds, self._prices.row_seconds)
        for drafter, account in generation.accounts.items():
            with self._charged(account):
                drafter.observe(proposal, logits)

    def _select(self, drafting: Drafting) -> tuple[set[Node], float]:
        """The rows worth their time, and the chance for which one more would be."""
        nodes = [node for proposal in drafting for node in self._candidates(proposal)]
        required = set(nodes).intersection(node for each in drafting for node in _required(each))
        optional = [n for n in nodes if n.chance > tuning.LEAST_CHANCE and n not in required]
        optional.sort(key=lambda node: -node.chance)  # stable, so a parent precedes its child
        # No tree goes far past the sizes that have been timed.
        most = min(len(optional), tuning.MOST_ROWS, 2 * self._prices.costs.most_rows)
        more = tuning.PRICED_ROWS
        curve = self._prices.costs.curve(
            self._prices.rows + len(required), most + more, self._prices.cache_lengths
        )
        prices = (self._prices.rate * curve).tolist()
        affordable = bisect_right(prices, prices[0] + self._prices.rate * self._funds(drafting)) - 1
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
        step = self._prices.rate * self._runner.costs(drafter).seconds(1, [0])
        if step + floor >= tuning.HIT_RATE and not drafter.fixed:
            return False  # as in a full batch: no guess would repay both its step and its row
        openings = [
            (proposal, node)
            for proposal, generation in drafting.items()
            if drafter in generation.accounts
            and self._runner.is_ready(
                generation, drafter, tuning.HIT_RATE * proposal.root.unguessed
            )
            for node in drafter.frontier(proposal, floor)
        ]
        openings.sort(key=lambda opening: -opening[1].chance)  # so parents come first
        if openings and not drafter.fixed:
            worths = [tuning.HIT_RATE * node.unguessed for _, node in openings[: tuning.MOST_ROWS]]
            curve = self._runner.costs(drafter).curve(
                1, len(worths) - 1, self._prices.cache_lengths
            )
            del openings[_best_count(worths, [0.0, *(self._prices.rate * curve).tolist()]) :]
        work: dict[Proposal, list[Node]] = {}
        for proposal, node in openings:
            work.setdefault(proposal, []).append(node)
        if work:
            self._runner.step(drafter, work, [drafting[proposal] for proposal in work])
        return bool(work)

    def _funds(self, drafting: Drafting) -> float:
        """Seconds that the drafters who have guessed could lose, if every guess were wrong."""
        funds = 0.0
        for proposal, generation in drafting.items():
            voters = {source for node in proposal.root.children.values() for source in node.votes}
            for drafter in generation.drafters:
                if not voters.isdisjoint(drafter.sources):
                    funds += max(0.0, self._prices.balance(generation, drafter))
        return funds

    @contextmanager
    def _charged(self, account: Account) -> Iterator[None]:
        """Charges the time of work in Python, up to one pass: more means the machine stalled."""
        start = time.perf_counter()
        yield
        account.seconds -= min(time.perf_counter() - start, self._prices.pass_seconds)
