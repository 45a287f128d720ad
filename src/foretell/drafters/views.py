"""A sequence as a draft model sees it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from foretell.core.protocols import Logits
from foretell.core.sequence import SequenceState
from foretell.drafters.draft_cache import Path
from foretell.drafters.proposal import Node

Rows = Mapping[Path, tuple[Logits, int]]  # the draft's logits after each path run in this round


class Forecast(NamedTuple):
    """What the draft expects after some nodes, over the target's vocabulary."""

    paths: Sequence[Path]  # of the nodes, in the target's tokens; a parent comes first
    logits: Logits
    rows: Sequence[int]


class View(Protocol):
    def settle(self) -> list[int]:
        """The draft's tokens that have become settled since the last call."""

    def path(self, node: Node) -> Path:
        """The draft's tokens from the settled ones to the end of this node. It may be empty."""

    def forecast(self, nodes: Sequence[Node], rows: Rows) -> Forecast:
        """For nodes whose paths have just been run. It may revise or add others too."""


class SameTokens:
    """For a draft with the target's tokenizer. The last token is the first of every path."""

    def __init__(self, sequence: SequenceState) -> None:
        self._tokens = sequence.tokens
        self._settled = 0

    def settle(self) -> list[int]:
        begin, self._settled = self._settled, len(self._tokens) - 1
        return self._tokens[begin:-1]

    def path(self, node: Node) -> Path:
        return (self._tokens[-1], *node.path)

    def forecast(self, nodes: Sequence[Node], rows: Rows) -> Forecast:
        places = [rows[self.path(node)] for node in nodes]
        return Forecast([node.path for node in nodes], places[0][0], [row for _, row in places])
