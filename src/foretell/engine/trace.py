"""A verified round, as data."""

import math
from collections.abc import Sequence

from foretell.core.protocols import Logits
from foretell.core.results import TARGET, Emitted, Guess, Round, Verdict
from foretell.drafters.proposal import Node, Proposal
from foretell.text.tokenizer import Tokenizer


def trace_round(
    proposal: Proposal, logits: Logits, texts: Sequence[str], tokenizer: Tokenizer
) -> Round:
    """`texts` has what each of the round's tokens added to the output."""
    rows = proposal.rows
    decided = {node for node, _ in proposal.outcomes()}

    def verdict(parent: Node, node: Node) -> Verdict:
        if node in proposal.reached:
            return "accepted"
        return "rejected" if parent in decided else "unreached"

    guesses = {
        rows[node]: Guess(
            token=node.token,
            text=tokenizer.decode([node.token], special=True),
            parent=rows[parent] - 1,
            source=node.source,
            draft_probability=node.probability,
            target_probability=math.exp(logits.logprobs(rows[parent], [node.token])[0]),
            verdict=verdict(parent, node),
        )
        for parent in proposal.nodes
        for node in parent.children.values()
        if node in rows
    }
    sources = [*(node.source for node in proposal.reached[1:]), TARGET]
    tokens = proposal.sequence.tokens[proposal.length :]
    return Round(
        guesses=tuple(guesses[row] for row in sorted(guesses)),
        emitted=tuple(
            Emitted(token=token, text=text, source=source)
            for token, text, source in zip(tokens, texts, sources, strict=False)
        ),
    )
