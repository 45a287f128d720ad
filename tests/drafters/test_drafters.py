import numpy as np
import pytest

from foretell.drafters.calibration import Source
from foretell.drafters.copying import CopyDrafter
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.model import LoadedDraft, ModelDrafter
from foretell.drafters.prediction import PredictionDrafter
from foretell.drafters.proposal import Proposal, Vote
from foretell.drafters.suffixes import SuffixIndex

from fakes import (
    SIZE,
    FakeModel,
    drafting,
    finish,
    generate,
    new_generation,
    new_loop,
    reciting,
)


def propose(drafter, tokens, **settings):
    proposal = Proposal(new_generation([drafter], tokens, **settings).sequence)
    drafter.extend(proposal, 0.02)
    while isinstance(drafter, ModelDrafter) and (nodes := drafter.frontier(proposal, 0.02)):
        drafter.step([(proposal, node) for node in nodes])
    return proposal


def paths(proposal):
    return [node.path for node in proposal.nodes[1:]]


def likeliest(proposal, depth):
    return max((n for n in proposal.nodes if len(n.path) == depth), key=lambda n: n.chance).path


def test_classic_lookup_copies_what_followed_the_latest_occurrence():
    tokens = [1, 2, 3, 4, 5, 1, 2, 6, 7, 8, 9, 2, 1, 2]
    assert paths(propose(CopyDrafter(2, 3), tokens)) == [(6,), (6, 7), (6, 7, 8)]
    assert paths(propose(CopyDrafter(3, 3), tokens)) == []
    assert paths(propose(CopyDrafter(2, 3), [1])) == []


def test_no_drafter_extends_an_end_token():
    proposal = propose(CopyDrafter(1, 4), [1, 2, 3, 4, 1], ends=frozenset({3}))
    assert paths(proposal) == [(2,), (2, 3)]


def test_lookup_prefers_the_longer_match_and_then_the_commoner():
    tokens = [2, 9, 0, 2, 9, 0, 5, 1, 2, 7, 0, 5, 1, 2]
    assert likeliest(propose(LookupDrafter(shared=False), tokens), 2) == (7, 0)
    assert likeliest(propose(LookupDrafter(shared=False), [*tokens[:10], 8, 2]), 1) == (9,)


def test_lookup_matches_on_the_text_and_on_every_guess_after_it():
    tokens = [1, 2, 3, 4, 5, 9, 4, 6, 9, 4, 6, 1, 2]
    assert likeliest(propose(LookupDrafter(shared=False), tokens), 3) == (3, 4, 5)


def test_an_index_built_in_steps_equals_one_built_at_once():
    tokens = np.random.default_rng(0).integers(0, 4, 300).tolist()
    stepped, whole = SuffixIndex(), SuffixIndex()
    for end in (1, 2, 50, 51, 300):
        stepped.add(tokens, range(stepped.size, end))
    whole.add(tokens, range(300))
    assert stepped.votes(tuple(tokens[-16:]), "") == whole.votes(tuple(tokens[-16:]), "") != []


@pytest.mark.parametrize("shared", [True, False])
def test_earlier_outputs_are_drafted_from_only_when_shared(shared):
    loop, team = new_loop(FakeModel(reciting(range(SIZE)))), [LookupDrafter(shared=shared)]
    first, second = (finish(loop, new_generation(team, [0], 20)).stats for _ in range(2))
    assert first.accepted == 0
    assert (second.accepted > 0) == shared
    team[0].forget()
    assert finish(loop, new_generation(team, [0], 20)).stats.accepted == 0


def test_recycling_guesses_a_runner_up_that_the_text_never_held():
    def runner_up(history):
        return 9 * np.eye(SIZE)[[2, 3]].T @ [1, 0.99] if history[-1] == 1 else 9 * np.eye(SIZE)[1]

    drafter = LookupDrafter(shared=True)
    assert generate(FakeModel(runner_up), drafter, prompt=[0], max_tokens=4).tokens == [1, 2, 1, 2]
    guesses = propose(drafter, [0, 1]).root.children
    assert guesses[3].source == "recycled"
    assert guesses[2].chance > guesses[3].chance > 0.1


@pytest.mark.parametrize("edit", ["none", "insert", "delete", "replace"])
def test_a_prediction_is_picked_up_again_after_an_edit(edit):
    line = [7, 7, 7, 8]  # repeated lines, as in code, make a short match ambiguous
    random = np.random.default_rng(0)
    old = [token for _ in range(20) for token in (*line, *random.integers(9, SIZE, 6).tolist())]
    cut = {"none": 0, "insert": 0, "delete": 35, "replace": 4}[edit]
    new = old[:95] + ([1, 2, 3] if edit in ("insert", "replace") else []) + old[95 + cut :]
    target = FakeModel(reciting([0, *new]))
    settings = {"prompt": [0], "max_tokens": len(new), "prediction": tuple(old)}
    result = generate(target, PredictionDrafter(), **settings)
    assert result.tokens == new
    assert result.stats.prediction_accepted == result.stats.accepted > 0.6 * len(new)


def test_a_confidence_gate_ends_the_chain_but_drafts_at_least_one():
    def fading(history):
        return np.log([0.8, 0.1, 0.1] if len(history) < 6 else [0.4, 0.3, 0.3])

    def length(tokens):
        drafter = drafting(FakeModel(fading, vocab_size=3), gamma=15, confidence=0.5)
        return len(paths(propose(drafter, [0] * tokens)))

    assert [length(2), length(5), length(6)] == [4, 1, 1]


@pytest.mark.parametrize("context", [1000, 100], ids=["whole", "window"])
def test_a_draft_reads_only_the_new_tokens_of_a_second_turn(context):
    model = FakeModel(context=context)
    drafters = [ModelDrafter(LoadedDraft(model, 0.02, None), gamma=2)]
    loop, prompt = new_loop(FakeModel()), [token % SIZE for token in range(500)]
    first = finish(loop, new_generation(drafters, prompt, 10))
    model.passes.clear()
    finish(loop, new_generation(drafters, [*prompt, *first.tokens, 1, 2, 3], 4))
    assert 0 < sum(model.passes) < 15


def test_a_draft_that_cannot_read_all_reads_the_start_and_the_end():
    model, prompt = FakeModel(context=100), [1] * 100 + [2] * 300 + [3] * 100
    generate(FakeModel(), drafting(model, gamma=2), prompt=prompt, max_tokens=3)
    assert set(model.texts[0][:20]) == {1}
    assert set(model.texts[0][45:50]) == {3}
    assert 2 not in model.texts[0][:50]


def test_drafters_that_agree_share_a_node_and_raise_its_chance():
    proposal = propose(CopyDrafter(9, 1), [1, 2])
    proposal.vote(proposal.root, Source("a"), [Vote(5, 1.0, None), Vote(6, 1.0, None)])
    alone = proposal.root.children[5].chance
    proposal.vote(proposal.root, Source("b"), [Vote(5, 1.0, None)])
    assert paths(proposal) == [(5,), (6,)]
    assert proposal.root.children[5].chance > alone > proposal.root.children[6].chance


def test_calibration_finds_the_real_rate():
    source, random = Source("boastful"), np.random.default_rng(0)
    for _ in range(500):
        odds = source.odds(0, 20)
        source.learn(0, odds / (1 + odds), 1, random.random() < 0.3)
    assert odds / (1 + odds) == pytest.approx(0.3, abs=0.08)
