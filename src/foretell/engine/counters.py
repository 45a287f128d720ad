"""The counts behind Stats."""

from collections import Counter
from dataclasses import dataclass, field

from foretell.core.results import Stats
from foretell.core.sequence import SequenceState
from foretell.drafters.prediction import PREDICTION
from foretell.drafters.proposal import Proposal


@dataclass
class Counters:
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    _drafted: int = 0
    _offered: Counter[int] = field(default_factory=Counter)
    _accepted: Counter[int] = field(default_factory=Counter)
    _prediction_drafted: int = 0
    _prediction_accepted: int = 0

    def add_time(self, seconds: float, *, decoding: bool) -> None:
        if decoding:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds

    def count(self, proposal: Proposal) -> None:
        drafted = [node for node in proposal.nodes[1:] if node in proposal.rows]
        self._drafted += len(drafted)
        self._prediction_drafted += sum(node.voted_by(PREDICTION) for node in drafted)
        self._prediction_accepted += sum(node.voted_by(PREDICTION) for node in proposal.reached)
        self._accepted.update(range(len(proposal.reached) - 1))
        for depth, (node, _) in enumerate(proposal.outcomes()):
            if any(child in proposal.rows for child in node.children.values()):
                self._offered[depth] += 1

    def stats(self, sequence: SequenceState) -> Stats:
        depths = range(len(self._offered))
        return Stats(
            prompt_tokens=sequence.prompt_length,
            cached_tokens=self.cached_tokens,
            new_tokens=len(sequence.tokens) - sequence.prompt_length,
            target_passes=sequence.passes,
            drafted=self._drafted,
            accepted=self._accepted.total(),
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            offered_by_depth=tuple(self._offered[depth] for depth in depths),
            accepted_by_depth=tuple(self._accepted[depth] for depth in depths),
            prediction_drafted=self._prediction_drafted,
            prediction_accepted=self._prediction_accepted,
        )
