"""Several models under one scheduler and one budget."""

import numpy as np
import pytest

from foretell.core.budget import Budget
from foretell.core.errors import UnavailableError
from foretell.engine.scheduler import Scheduler

from fakes import (
    FakeModel,
    drafting,
    generate,
    join,
    nearly_scrambled,
    new_loop,
    new_request,
    outcome,
    scrambled,
)

MODELS = [scrambled, lambda history: scrambled(history, salt=7)]


def two_models(budget, max_batch=4, prefix_bytes=0):
    scheduler, targets = Scheduler(max_batch), [FakeModel(each) for each in MODELS]
    submits = [join(scheduler, new_loop(target, budget, prefix_bytes)) for target in targets]
    return scheduler, targets, submits


def solo(which, **ask):
    return outcome(generate(FakeModel(MODELS[which]), **ask))


def test_a_long_queue_for_one_model_does_not_hold_up_another():
    scheduler, _, (first, second) = two_models(Budget(), max_batch=1)
    order = []
    with scheduler.between_rounds():
        jobs = first([new_request([], max_tokens=5)] * 3, notify=lambda _: order.append("a"))
        jobs += second([new_request([], max_tokens=5)], notify=lambda _: order.append("b"))
    results = [outcome(job.result()) for job in jobs]
    assert results == [solo(which, max_tokens=5) for which in (0, 0, 0, 1)]
    assert results[0] != results[3]
    assert "".join(order[:10]) == "ab" * 5


@pytest.mark.parametrize("limit", [130, 200, 400])
def test_under_pressure_each_has_its_solo_text_and_the_budget_is_kept(limit, monkeypatch):
    random, budget, peaks = np.random.default_rng(limit), Budget(limit), []
    run = FakeModel._run
    monkeypatch.setattr(FakeModel, "_run", lambda *all: (run(*all), peaks.append(budget.used))[0])
    scheduler, _, submits = two_models(budget, prefix_bytes=10**6)
    drafters = [drafting(FakeModel(nearly_scrambled), budget=budget, gamma=2)], []
    asks = [
        {"prompt": random.integers(26, size=random.integers(10, 60)).tolist(), "max_tokens": 60}
        for _ in range(12)
    ]
    with scheduler.between_rounds():
        jobs = [
            submits[n % 2]([new_request(drafters[n % 2], **ask)])[0] for n, ask in enumerate(asks)
        ]
    results = [outcome(job.result()) for job in jobs]
    assert limit / 2 < max(peaks) <= limit
    assert results == [solo(n % 2, **ask) for n, ask in enumerate(asks)]
    assert all(queue.loop.caches.preemptions for queue in scheduler.queues)


def test_a_paused_request_gives_way_to_another_models():
    _, _, (first, second) = two_models(Budget(80))
    ask = {"prompt": [1] * 50, "max_tokens": 20}
    (paused,) = first([new_request([], **ask)], lead=1)
    assert outcome(second([new_request([], **ask)])[0].result()) == solo(1, **ask)
    assert outcome(paused.result()) == solo(0, **ask)


def test_what_cannot_fit_alone_fails_alone():
    _, _, (first, second) = two_models(Budget(50))
    (short,), (long,) = first([new_request([], [1], 40)]), second([new_request([], [2], 90)])
    with pytest.raises(UnavailableError, match="memory ran out"):
        long.result()
    assert outcome(short.result()) == solo(0, prompt=[1], max_tokens=40)


def test_removing_a_model_ends_only_its_own_requests():
    scheduler, targets, submits = two_models(Budget())
    gone, kept = (submit([new_request([])], lead=1)[0] for submit in submits)
    gone.receive()
    scheduler.remove(scheduler.queues[0])
    assert targets[0].cache_bytes == 0
    with pytest.raises(UnavailableError, match="stopped"):
        gone.result()
    with pytest.raises(UnavailableError, match="closed"):
        submits[0]([gone.request])
    assert outcome(kept.result()) == solo(1)
