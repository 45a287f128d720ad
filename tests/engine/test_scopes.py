"""What one scope has sent or received shows in nothing that another is told."""

from dataclasses import replace

import numpy as np
import pytest

from foretell.drafters import lookup
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.model import LoadedDraft, ModelDrafter

from fakes import (
    SIZE,
    FakeModel,
    finish,
    nearly_scrambled,
    new_generation,
    new_loop,
    new_request,
    new_scheduler,
    reciting,
)


def scope(name):
    """Equal for equal names and never the same object, as the server's are."""
    return (None, name)


@pytest.mark.parametrize(("names", "rows"), [("abc", 300), ("aaa", 102)])
def test_only_requests_of_one_scope_share_a_prefill(names, rows):
    target = FakeModel()
    _, submit = new_scheduler(new_loop(target), 16)
    jobs = submit([new_request([], [3] * 100, 1, scope=scope(name)) for name in names])
    for job in jobs:
        job.result()
    assert sum(target.passes) == rows


@pytest.mark.parametrize(("name", "reused"), [("owner", True), ("stranger", False)])
def test_the_prefixes_of_the_target_and_of_a_draft_serve_one_scope(name, reused):
    target, draft = FakeModel(), FakeModel(nearly_scrambled)
    drafters = [ModelDrafter(LoadedDraft(draft, 0.02, 10**6), gamma=2)]
    loop = new_loop(target, prefix_bytes=10**6)
    finish(loop, new_generation(drafters, [3] * 200, 5, scope=scope("owner")))
    draft.passes.clear()
    stats = finish(loop, new_generation(drafters, [3] * 200, 5, scope=scope(name))).stats
    assert (stats.cached_tokens, sum(draft.passes) < 200) == (199 * reused, reused)


@pytest.mark.parametrize("running", [False, True], ids=["finished", "running"])
def test_a_right_guess_at_a_secret_gets_the_same_figures_as_a_wrong_one(running):
    def figures(secret, name):
        """The secret is a prompt, and the answer that follows from it."""
        loop, team = new_loop(FakeModel(), prefix_bytes=10**6), [LookupDrafter(shared=True)]
        owner = new_generation(team, secret, 60, scope=scope("owner"))
        while len(owner.sequence.tokens) < 70:
            loop.run_round([owner])
        if not running:
            finish(loop, owner)
        # Prices and calibration hold no text, but follow all the traffic. So they start anew.
        caches, loop = loop.caches, new_loop(FakeModel())
        loop.caches = caches
        for source in team[0].sources:
            source.__init__(source.name)
        result = finish(loop, new_generation(team, guess, 40, scope=scope(name), trace=True))
        return replace(result.stats, prefill_seconds=0, decode_seconds=0), result.trace

    guess, other = np.random.default_rng(0).integers(0, SIZE, (2, 30)).tolist()
    assert figures(guess, "stranger") == figures(other, "stranger")
    assert figures(guess, "owner") != figures(other, "owner")


@pytest.mark.parametrize(("limit", "value"), [("_MOST_SCOPES", 3), ("_MOST_BYTES", 200_000)])
def test_lookup_forgets_the_scopes_that_were_used_least_recently(limit, value, monkeypatch):
    monkeypatch.setattr(lookup, limit, value)
    loop, team = new_loop(FakeModel(reciting(range(SIZE)))), [LookupDrafter(shared=True)]

    def is_remembered(name, max_tokens=12):
        generation = new_generation(team, [0], max_tokens, scope=scope(name))
        return finish(loop, generation).stats.accepted > 0

    assert not is_remembered("regular")
    for visitor in range(30):
        assert not is_remembered(visitor)
        is_remembered("regular", max_tokens=1)
    assert [is_remembered(name) for name in (29, "regular", 0)] == [True, True, False]
