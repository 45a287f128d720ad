"""The tree that all the drafters of a sequence grow together during one round."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from foretell.core.context import Context
from foretell.core.sampling import Floats
from foretell.drafters.calibration import Calibration

MOST_ROWS = 96  # in a tree whose size the budget chooses
_NEGLIGIBLE = 0.012


class Vote(NamedTuple):
    """A drafter's guess at the next token."""

    token: int
    odds: float  # against a token that it did not vote for
    kind: Hashable  # votes of one kind are calibrated together


class Sampled(NamedTuple):
    """A token that a draft drew for the ratio test, and the distribution that it came from."""

    token: int
    distribution: Floats


class Node:
    """A guessed token, or at the root the sequence's last one."""

    __slots__ = (
        "chance", "children", "conditional", "odds", "path", "probability", "required", "row",
        "sampled", "token", "votes",
    )  # fmt: skip

    def __init__(self, token: int, path: tuple[int, ...]) -> None:
        self.token = token
        self.path = path  # the guessed tokens down to this one
        self.children: dict[int, Node] = {}
        self.votes: list[tuple[str, Hashable, float]] = []  # source, kind, calibrated odds
        self.odds = 0.0
        self.conditional = 1.0  # the chance that it is accepted if its parent is
        self.chance = 1.0  # the chance that it is accepted
        self.required = False  # verified whatever the budget says
        self.probability: float | None = None  # a draft model's, for the trace
        self.sampled: Sampled | None = None  # what follows this node
        self.row: int | None = None  # in the target's logits, if it is verified

    @property
    def source(self) -> str:
        return max(self.votes, key=lambda vote: vote[2])[0]

    def voted_by(self, source: str) -> bool:
        return any(vote[0] == source for vote in self.votes)


class Proposal:
    def __init__(self, context: Context, calibration: Calibration) -> None:
        self.context = context
        self.root = Node(context.tokens[-1], ())
        self.length = len(context.tokens)  # as the round began
        self.nodes = [self.root]  # each after its parent
        self.reached = [self.root]  # once verified: the nodes that the output went through
        self.row_seconds = 0.0  # once verified: what each drafted row added to the pass
        self._room = context.limit - self.length - 1  # a round also emits the target's own token
        self._calibration = calibration

    def can_extend(self, node: Node) -> bool:
        ended = node.path and node.token in self.context.ends
        return len(node.path) < self._room and not ended

    def vote(self, parent: Node, source: str, votes: Iterable[Vote], *, keep: bool = False) -> None:
        """Add guesses below `parent`. Those that agree become one node, with a noisy-or's odds.

        Hopeless ones are dropped, unless `keep`.
        """
        if not self.can_extend(parent):
            return
        for token, claimed, kind in votes:
            if token >= self.context.vocab_size:
                continue
            node = parent.children.get(token)
            if node is None:
                if claimed * parent.chance < _NEGLIGIBLE and not keep:
                    continue
                node = parent.children[token] = Node(token, (*parent.path, token))
                self.nodes.append(node)
            odds = self._calibration.odds(source, kind, claimed) + 1e-12
            node.votes.append((source, kind, odds))
            node.odds += odds + node.odds * odds
        total = 1 + sum(child.odds for child in parent.children.values())
        for child in parent.children.values():
            child.conditional = child.odds / total
        changed = [parent]
        for node in changed:
            for child in node.children.values():
                child.chance = node.chance * child.conditional
                changed.append(child)

    def vote_for_copy(self, source: str, tokens: Iterable[int], matched: int) -> list[Node]:
        """Add a chain copied from a text whose last `matched` tokens equal the sequence's."""
        chain = [self.root]
        for run, token in enumerate(tokens, matched):
            self.vote(chain[-1], source, [Vote(token, 0.4 * run**1.3, run.bit_length())], keep=True)
            if token not in chain[-1].children:
                break
            chain.append(chain[-1].children[token])
        return chain[1:]

    def outcomes(self) -> Iterator[tuple[Node, int]]:
        """Each node that the output went through, with the token that the target put after it."""
        return zip(self.reached, self.context.tokens[self.length :], strict=False)

    def learn(self) -> None:
        """Every guess below a reached node now has a verdict, whether it was verified or not."""
        for parent, token in self.outcomes():
            for node in parent.children.values():
                for source, kind, odds in node.votes:
                    share = odds / (1 + odds) * (1 + node.odds) / node.odds
                    right = node.token == token
                    self._calibration.learn(source, kind, node.conditional, share, right)
