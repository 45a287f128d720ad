"""A draft model's cache for one sequence."""

from collections.abc import Sequence

from foretell.core.context import Context
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Model, Step
from foretell.core.tree import Tree
from foretell.drafters.proposal import Node, Proposal


class Follower:
    """Holds the context from token `start` on. It may lag, and catches up when it is needed."""

    def __init__(self, model: Model, prefixes: PrefixCache, context: Context) -> None:
        self._model = model
        self._prefixes = prefixes
        self._context = context
        self.start = 0
        self.cache = prefixes.acquire(self._readable(0, len(context.tokens) - 1))
        self.ran: dict[tuple[int, ...], int] = {}  # this round's nodes: path to pending index
        self._pending = 0

    @property
    def lag(self) -> int:
        """Tokens to run before the last one."""
        return 0 if self.ran else len(self._context.tokens) - 1 - self.start - self.cache.length

    def fits(self, node: Node) -> bool:
        return len(self._context.tokens) - self.start + len(node.path) <= self._model.context

    def choose_window(self, affordable: int) -> None:
        """Start again from a later token if it must, or from the first once it can afford to.

        `affordable` is in tokens. Twice as many are put up with, rather than lose what is cached.
        """
        length, most = len(self._context.tokens), self._model.context
        if self.lag > 2 * affordable or length - self.start > most:
            self._restart(max(0, length - 1 - min(affordable, most // 2)))
        elif self.start and 2 * length <= min(affordable, most):
            self._restart(0)

    def reading_step(self, count: int) -> Step:
        """The next `count` tokens. The caller keeps them."""
        begin = self.start + self.cache.length
        return Step(self.cache, Tree.chain(self._readable(begin, begin + count)), 0)

    def drafting_step(self, nodes: Sequence[Node]) -> Step:
        """Nodes whose parents have run or come earlier. The root brings any lagging tokens."""
        chain = self.reading_step(self.lag).tree
        tokens, parents = list(chain.tokens), list(chain.parents)
        self._pending += len(chain)
        for node in nodes:
            tokens.append(node.token if node.token < self._model.vocab_size else 0)
            parents.append(self.ran[node.path[:-1]] if node.path else self._pending - 1)
            self.ran[node.path] = self._pending
            self._pending += 1
        return Step(self.cache, Tree(tuple(tokens), tuple(parents)), len(nodes))

    def keep(self, proposal: Proposal) -> None:
        if self.ran:
            path = [self.ran[node.path] for node in proposal.reached if node.path in self.ran]
            self.cache.keep([*range(self.ran[()]), *path])
        self.ran, self._pending = {}, 0

    def release(self) -> None:
        if not self.start:
            self._prefixes.release(self._readable(0, self.cache.length), self.cache)

    def _restart(self, start: int) -> None:
        self.start = start
        self.cache.truncate(0)

    def _readable(self, begin: int, end: int) -> list[int]:
        """The target's output layer may be padded with ids that the draft lacks."""
        size = self._model.vocab_size
        return [token if token < size else 0 for token in self._context.tokens[begin:end]]
