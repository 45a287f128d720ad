import pytest

from foretell.core.errors import ForetellError
from foretell.engine.scheduler import Job, Scheduler

from fakes import FakeModel, generate, new_generation, new_loop, result_of, scrambled


def test_jobs_share_passes_up_to_the_batch_size():
    target = FakeModel()
    scheduler = Scheduler(new_loop(target), max_batch=3)
    jobs = [Job(new_generation([], [token], 10)) for token in range(5)]
    scheduler.submit(jobs)
    for token, job in enumerate(jobs):
        alone = generate(FakeModel(), prompt=[token], max_tokens=10)
        assert result_of(scheduler, job).tokens == alone.tokens
    assert (max(target.passes), sum(target.passes), len(target.passes)) == (3, 50, 21)
    assert (len(scheduler), len(scheduler.loop.caches)) == (0, 0)


def test_a_long_prompt_goes_in_chunks_while_another_job_streams():
    target = FakeModel()
    scheduler = Scheduler(new_loop(target), max_batch=2)
    short, long = (
        Job(new_generation([], [1], 50)),
        Job(new_generation([], [2] * 900, 1)),
    )
    long.notify = lambda: seen.append(short.outbox.qsize())
    seen = []
    scheduler.submit([short, long])
    result_of(scheduler, long)
    scheduler.close()
    assert seen[0] >= 5
    assert max(target.passes) < 200


@pytest.mark.parametrize("fails_at", [1, 6])
def test_one_failing_job_fails_alone(fails_at):
    def fragile(history):
        if history[0] == 9 and len(history) == fails_at:
            raise MemoryError
        return scrambled(history)

    scheduler = Scheduler(new_loop(FakeModel(fragile)), max_batch=4)
    jobs = {token: Job(new_generation([], [token], 12)) for token in (1, 9, 2)}
    scheduler.submit(list(jobs.values()))
    with pytest.raises(ForetellError, match="memory ran out"):
        result_of(scheduler, jobs.pop(9))
    for token, job in jobs.items():
        alone = generate(FakeModel(), prompt=[token], max_tokens=12)
        assert result_of(scheduler, job).tokens == alone.tokens


def test_an_unread_job_pauses_and_holds_up_nobody():
    scheduler = Scheduler(new_loop(FakeModel()), max_batch=1)
    unread, other = Job(new_generation([]), lead=2), Job(new_generation([]))
    scheduler.submit([unread, other])
    expected = result_of(scheduler, other).tokens
    assert unread.outbox.qsize() == 2
    assert result_of(scheduler, unread).tokens == expected


def test_closing_tells_whoever_waits():
    scheduler = Scheduler(new_loop(FakeModel()), max_batch=1)
    job = Job(new_generation([]), lead=1)
    scheduler.submit([job])
    scheduler.close()
    with pytest.raises(ForetellError, match="stopped"):
        result_of(scheduler, job)
    with pytest.raises(ForetellError, match="closed"):
        scheduler.submit([job])
