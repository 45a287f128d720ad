import pytest

from foretell import DraftModel
from foretell.distill.evaluation import evaluate

import tiny


@pytest.mark.parametrize("gamma", [1, 4])
def test_a_replay_gives_the_engines_own_figures(llm, reference, draft, gamma):
    prompt = tiny.random_tokens(10)
    chain = DraftModel(draft, gamma=gamma, weights="f32")
    result = llm.generate(prompt, max_tokens=60, ignore_eos=True, draft=chain)
    tiny.assert_speculated(result)
    logits = tiny.reference_logits(tiny.blurred(reference), prompt + result.tokens[:-1])
    replayed = evaluate([(logits[-60:].argmax(-1) == result.tokens).tolist()], gamma)
    stats = result.stats
    assert replayed.tokens_per_pass == stats.tokens_per_pass
    assert replayed.first_accepted == stats.accepted_by_depth[0] / stats.offered_by_depth[0]
    assert replayed.acceptance_rate == pytest.approx(stats.acceptance_rate, abs=0.01)
