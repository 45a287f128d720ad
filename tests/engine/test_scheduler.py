import numpy as np
import pytest

from foretell.core.budget import Budget
from foretell.core.errors import ForetellError
from foretell.engine import caches
from foretell.engine.job import Job

from fakes import (
    FakeModel,
    generate,
    new_generation,
    new_loop,
    new_request,
    new_scheduler,
    outcome,
    scrambled,
)


def test_jobs_share_passes_up_to_the_batch_size():
    target = FakeModel()
    scheduler, submit = new_scheduler(new_loop(target), max_batch=3)
    jobs = submit([new_request([], [token], 10) for token in range(5)])
    for token, job in enumerate(jobs):
        alone = generate(FakeModel(), prompt=[token], max_tokens=10)
        assert job.result().tokens == alone.tokens
    assert (max(target.passes), sum(target.passes), len(target.passes)) == (3, 50, 21)
    assert (len(scheduler), len(scheduler.queues[0].loop.caches)) == (0, 0)


def test_a_long_prompt_goes_in_chunks_while_another_job_streams():
    target = FakeModel()
    scheduler, submit = new_scheduler(new_loop(target), max_batch=2)
    seen = []
    _, long = submit(
        [new_request([], [1], 50), new_request([], [2] * 900, 1)],
        notify=lambda job: seen.append(job.request.max_tokens),
    )
    long.result()
    scheduler.close()
    assert seen.index(1) >= 5
    assert max(target.passes) < 200


@pytest.mark.parametrize("fails_at", [1, 6])
def test_one_failing_job_fails_alone(fails_at):
    def fragile(history):
        if history[0] == 9 and len(history) == fails_at:
            raise MemoryError
        return scrambled(history)

    _, submit = new_scheduler(new_loop(FakeModel(fragile)), max_batch=4)
    submitted = submit([new_request([], [token], 12) for token in (1, 9, 2)])
    jobs = {job.request.prompt[0]: job for job in submitted}
    with pytest.raises(ForetellError, match="memory ran out"):
        jobs.pop(9).result()
    for token, job in jobs.items():
        alone = generate(FakeModel(), prompt=[token], max_tokens=12)
        assert job.result().tokens == alone.tokens


def test_an_unread_job_pauses_and_holds_up_nobody():
    _, submit = new_scheduler(new_loop(FakeModel()), max_batch=1)
    (unread,), (other,) = submit([new_request([])], lead=2), submit([new_request([])])
    expected = other.result().tokens
    assert unread.outbox.qsize() == 2
    assert unread.result().tokens == expected


def test_closing_tells_whoever_waits():
    scheduler, submit = new_scheduler(new_loop(FakeModel()), max_batch=1)
    (job,) = submit([new_request([])], lead=1)
    scheduler.close()
    with pytest.raises(ForetellError, match="stopped"):
        job.result()
    with pytest.raises(ForetellError, match="closed"):
        submit([job.request])


@pytest.mark.parametrize("seed", range(12))
def test_every_round_runs_a_pass_whichever_jobs_pause_and_come_back(seed):
    random, target = np.random.default_rng(seed), FakeModel()
    loop = new_loop(target, Budget(int(random.integers(420, 1200))), prefix_bytes=seed % 2 * 500)
    asks = [
        {"prompt": [random.integers(2)] * random.integers(200, 400), "max_tokens": 6}
        for _ in range(8)
    ]
    generations = [new_generation([], **ask) for ask in asks]
    while left := [each for each in generations if not each.finish_reason]:
        batch = [each for each in left if random.random() < 0.6][:3]
        passes = len(target.passes)
        loop.run_round(batch)
        assert len(target.passes) == passes + bool(batch)
        for each in batch:
            if each.finish_reason:
                loop.caches.release(each)
    for each, ask in zip(generations, asks, strict=True):
        assert outcome(each.take_piece().result) == outcome(generate(FakeModel(), **ask))


def test_choices_that_wait_for_a_long_prompt_compare_it_once(monkeypatch):
    compared, compare = [], caches.common_length
    monkeypatch.setattr(caches, "common_length", lambda *two: compared.append(1) or compare(*two))
    target = FakeModel()
    _, submit = new_scheduler(new_loop(target), max_batch=4)
    jobs = submit([new_request([], [3] * 900, 1, choice=choice) for choice in range(4)])
    for job in jobs:
        job.result()
    assert len(target.passes) > 5
    assert len(compared) <= 3 + 6  # as each begins to wait, and with all before it as it begins


def test_a_round_does_not_look_at_the_jobs_behind_its_batch():
    looks = []

    class Watched(Job):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    scheduler, submit = new_scheduler(new_loop(FakeModel()), max_batch=1)
    seen = []
    with scheduler.between_rounds():
        submit([new_request([], max_tokens=50)], notify=lambda _: seen.append(len(looks)))
        (last,) = submit([new_request([])])
        last.__class__ = Watched
    last.result()
    assert seen == seen[:1] * 50
