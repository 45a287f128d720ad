"""Verification: the sampler walks down the tree for as long as it draws a guessed token."""

from dataclasses import replace

import numpy as np

from foretell.core.errors import ForetellError
from foretell.core.protocols import Logits
from foretell.core.sampling import Floats
from foretell.core.sequence import SequenceState
from foretell.drafters.proposal import Proposal, Sampled
from foretell.engine.generation import Generation


def walk(generation: Generation, proposal: Proposal, logits: Logits) -> None:
    """Emit tokens for as long as each was guessed, and note the path in `proposal.reached`."""
    node, row = proposal.root, 0
    while True:
        token = _next_token(generation.sequence, logits, row, node.sampled)
        generation.emit(token, logits, row)
        child = node.children.get(token)
        if child is None or child not in proposal.rows:
            return
        proposal.reached.append(child)
        if generation.finish_reason:
            return
        node, row = child, proposal.rows[child]


def _next_token(sequence: SequenceState, logits: Logits, row: int, sampled: Sampled | None) -> int:
    draw = sequence.sampler.draw()
    if sequence.grammar:
        draw = replace(draw, forbidden=sequence.grammar.forbidden())
    ranking = logits.rank([row], [draw], 1)[0]
    if not ranking.tokens:
        raise ForetellError("the model's logits are not numbers; its weights may be damaged")
    if sampled is None:
        return ranking.tokens[0]
    uniform = sequence.sampler.uniform(sequence.test_stream)
    return ratio_test(logits.distribution(row, draw), sampled, uniform)


def ratio_test(target: Floats, sampled: Sampled, uniform: float) -> int:
    """Accept with chance target / draft, or else draw from the part of target that draft lacks.

    The two outcomes split [0, 1) between them, so one uniform number decides both.
    """
    token, draft = sampled
    accepted = float(target[token]) / float(draft[token]) if token < len(target) else 0.0
    if uniform < accepted:
        return token
    residual = target.astype(np.float64)
    residual[: len(draft)] -= draft[: len(target)]
    cumulative = np.cumsum(residual.clip(0) if residual.max() > 0 else target)
    point = (uniform - accepted) / (1 - accepted) * cumulative[-1]
    return int(np.searchsorted(cumulative, min(point, np.nextafter(cumulative[-1], 0)), "right"))
