"""The tree that all the drafters of a sequence grow together during one round."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from foretell.core.sampling import Floats
from foretell.core.sequence import SequenceState
from foretell.core.tree import Tree
from foretell.core.tuning import LEAST_CHANCE
from foretell.drafters.calibration import Source

_NO_ODDS = 1e-12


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
        "chance", "children", "conditional", "odds", "path", "probability", "sampled", "token",
        "votes",
    )  # fmt: skip

    def __init__(self, token: int, path: tuple[int, ...]) -> None:
        self.token = token
        self.path = path  # the guessed tokens down to this one
        self.children: dict[int, Node] = {}
        self.votes: dict[Source, tuple[Hashable, float]] = {}  # kind and calibrated odds
        self.odds = 0.0
        self.conditional = 1.0  # the chance that it is accepted if its parent is
        self.chance = 1.0  # the chance that it is accepted
        self.probability: float | None = None  # a draft model's, for the trace
        self.sampled: Sampled | None = None  # what follows this node

    @property
    def source(self) -> str:
        return max(self.votes, key=lambda source: self.votes[source][1]).name

    def add_vote(self, source: Source, kind: Hashable, odds: float) -> None:
        self.votes[source] = kind, odds + _NO_ODDS
        self.odds = 0.0
        for _, each in self.votes.values():
            self.odds += each + self.odds * each

    def voted_by(self, name: str) -> bool:
        return any(source.name == name for source in self.votes)


class Proposal:
    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self.root = Node(sequence.tokens[-1], ())
        self.length = len(sequence.tokens)  # as the round began
        self.nodes = [self.root]  # each after its parent
        self.rows: dict[Node, int] = {}  # once laid out: each verified node's row of logits
        self.reached = [self.root]  # once verified: the nodes that the output went through
        self.required: dict[Source, list[Node]] = {}  # chains verified whatever they cost
        self.asked: set[tuple[tuple[Source, ...], Node]] = set()  # who has guessed below what
        self._room = sequence.limit - self.length - 1  # a round also emits the target's own token

    def can_extend(self, node: Node) -> bool:
        ended = node.path and node.token in self.sequence.ends
        return len(node.path) < self._room and not ended

    def find(self, path: Iterable[int]) -> Node | None:
        node = self.root
        for token in path:
            if token not in node.children:
                return None
            node = node.children[token]
        return node

    def vote(
        self, parent: Node, source: Source, votes: Iterable[Vote], *, keep: bool = False
    ) -> None:
        """Add guesses below `parent`, in place of the source's earlier ones there.

        Those of several sources that agree become one node, with a noisy-or's odds. Hopeless ones
        are dropped, unless `keep`.
        """
        if not self.can_extend(parent):
            return
        for child in parent.children.values():
            if source in child.votes:
                child.add_vote(source, child.votes[source][0], 0.0)
        for token, claimed, kind in votes:
            if token >= self.sequence.vocab_size:
                continue
            node = parent.children.get(token)
            if node is None:
                if claimed * parent.chance < LEAST_CHANCE and not keep:
                    continue
                node = parent.children[token] = Node(token, (*parent.path, token))
                self.nodes.append(node)
            node.add_vote(source, kind, source.odds(kind, claimed))
        total = 1 + sum(child.odds for child in parent.children.values())
        for child in parent.children.values():
            child.conditional = child.odds / total
        changed = [parent]
        for node in changed:
            for child in node.children.values():
                child.chance = node.chance * child.conditional
                changed.append(child)

    def vote_for_copy(
        self, source: Source, tokens: Iterable[int], matched: int, floor: float = 0.0
    ) -> list[Node]:
        """Add a chain copied from a text whose last `matched` tokens equal the sequence's. It ends
        once its chance is below `floor`."""
        chain = [self.root]
        for run, token in enumerate(tokens, matched):
            self.vote(chain[-1], source, [Vote(token, 0.4 * run**1.3, run.bit_length())], keep=True)
            if token not in chain[-1].children:
                break
            chain.append(chain[-1].children[token])
            if chain[-1].chance < floor:
                break
        return chain[1:]

    def required_nodes(self) -> set[Node]:
        return {node for chain in self.required.values() for node in chain}

    def best_chain(self) -> list[Node]:
        """For a target that takes no trees."""
        chain, required = [self.root], self.required_nodes()
        while children := chain[-1].children:
            sampled = chain[-1].sampled
            best = max(children.values(), key=lambda node: (node in required, node.chance))
            chain.append(children.get(sampled.token, best) if sampled else best)
        return chain[1:]

    def lay_out(self, known: Sequence[int], chosen: Collection[Node]) -> Tree:
        """The tree for the target's pass: `known` tokens that end with the root, then its chosen
        nodes. The likeliest branch comes first, so the path to keep usually lies in place."""
        tokens, root = list(known), len(known) - 1
        parents = list(range(-1, root))
        waiting = [(self.root, -1)]
        while waiting:
            node, parent = waiting.pop()
            if node is not self.root:
                tokens.append(node.token)
                parents.append(parent)
            self.rows[node] = len(tokens) - 1 - root
            children = (child for child in node.children.values() if child in chosen)
            waiting += [(c, len(tokens) - 1) for c in sorted(children, key=lambda c: c.chance)]
        return Tree(tuple(tokens), tuple(parents))

    def outcomes(self) -> Iterator[tuple[Node, int]]:
        """Each node that the output went through, with the token that the target put after it."""
        return zip(self.reached, self.sequence.tokens[self.length :], strict=False)

    def best_guesses(self, sources: tuple[Source, ...]) -> Iterator[tuple[float, bool]]:
        """Wherever these sources were asked and the output went: the chance that they alone gave
        their best guess, and whether it was right."""
        for parent, token in self.outcomes():
            if (sources, parent) in self.asked:
                odds = {
                    guess: sum(node.votes[each][1] for each in sources if each in node.votes)
                    for guess, node in parent.children.items()
                }
                best = max(odds, key=odds.__getitem__, default=-1)
                yield odds.get(best, 0.0) / (1 + sum(odds.values())), best == token

    def learn(self) -> None:
        """Calibrates each source on the children of reached nodes, verified or not."""
        for parent, token in self.outcomes():
            for node in parent.children.values():
                for source, (kind, odds) in node.votes.items():
                    share = odds / (1 + odds) * (1 + node.odds) / node.odds
                    right = node.token == token
                    source.learn(kind, node.conditional, share, right)
