"""An exception at each stage of a round costs only the request at fault."""

import gc
import multiprocessing
import subprocess
import sys
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

from foretell.core.errors import UnavailableError
from foretell.core.prefixes import PrefixCache
from foretell.drafters.lookup import LookupDrafter
from foretell.drafters.model import ModelDrafter
from foretell.engine.generation import Generation

from fakes import (
    FakeCache,
    FakeModel,
    drafting,
    generate,
    nearly_scrambled,
    new_loop,
    new_request,
    new_scheduler,
    outcome,
)

# For each stage: the method, and from its arguments the tokens that it is working on.
STAGES = {
    "acquire": (PrefixCache, "acquire", lambda _, tokens, *rest: tokens),
    "prefill": (LookupDrafter, "receive", lambda _, sequence, *rest: sequence.tokens),
    "guess": (LookupDrafter, "extend", lambda _, proposal, floor: proposal.sequence.tokens),
    "draft": (ModelDrafter, "_vote", lambda _, proposal, forecast: proposal.sequence.tokens),
    "pass": (FakeModel, "_run", lambda _, cache, tree, scored: [*cache.tokens, *tree.tokens]),
    "emit": (Generation, "emit", lambda generation, *rest: generation.sequence.tokens),
    "observe": (ModelDrafter, "observe", lambda _, proposal, logits: proposal.sequence.tokens),
    "keep": (FakeCache, "keep", lambda cache, path: cache.tokens),
    "begin": (Generation, "__init__", lambda _, request, *rest: request.prompt),
    "deliver": (Generation, "take_piece", lambda generation: generation.sequence.tokens),
    "retire": (LookupDrafter, "release", lambda _, sequence: sequence.tokens),
}
ONCE = ("begin", "acquire", "prefill", "retire")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stage", STAGES)
def test_only_the_request_at_fault_fails(stage, seed, monkeypatch):
    random = np.random.default_rng(seed)
    culprit, due = int(random.integers(5)), 0 if stage in ONCE else int(random.integers(20, 45))
    asks = [{"prompt": [token] * 20, "max_tokens": 30} for token in range(5)]
    expected = [outcome(generate(FakeModel(), **ask)) for ask in asks]
    owner, name, tokens_of = STAGES[stage]
    original = getattr(owner, name)

    def faulty(*arguments):
        tokens = tokens_of(*arguments)
        if len(tokens) > due and tokens[0] == culprit:
            raise ZeroDivisionError
        return original(*arguments)

    monkeypatch.setattr(owner, name, faulty)
    target, draft = FakeModel(), FakeModel(nearly_scrambled)
    drafters = [LookupDrafter(shared=True), drafting(draft, gamma=2)]
    scheduler, submit = new_scheduler(new_loop(target), 4)
    jobs = submit([new_request(drafters, **ask) for ask in asks])
    for token, job in enumerate(jobs):
        if token == culprit:
            with pytest.raises(ZeroDivisionError):
                job.result()
        else:
            assert outcome(job.result()) == expected[token]
    assert len(target.texts) <= len(asks)  # no prompt was read again
    assert (len(scheduler), len(scheduler.queues[0].loop.caches), scheduler.stopped) == (0, 0, None)


def test_if_the_engine_dies_everyone_is_told():
    def dying(history):
        raise SystemExit("gone")

    _, submit = new_scheduler(new_loop(FakeModel(dying)), 1)
    for job in submit([new_request([])] * 2):
        with pytest.raises(UnavailableError, match="the engine has failed: gone"):
            job.result()
    with pytest.raises(UnavailableError, match="gone"):
        submit([new_request([])])


def test_submitting_and_cancelling_take_no_lock_and_an_unused_scheduler_is_collected():
    scheduler, submit = new_scheduler(new_loop(FakeModel()), 1)
    with (
        scheduler._forking,
        scheduler.between_rounds(),
    ):  # where the collector may interrupt a thread
        submit([new_request([])], lead=1)[0].cancel()
    thread, reference = scheduler._thread, weakref.ref(scheduler)
    del scheduler, submit
    gc.collect()
    thread.join(30)
    assert (thread.is_alive(), reference()) == (False, None)


@pytest.mark.parametrize("busy", [False, True])
def test_a_forked_child_generates_or_is_told_why_not(busy):
    scheduler, submit = new_scheduler(new_loop(FakeModel()), 1)
    submit([new_request([])] * busy, lead=1)

    def child():
        refusal = pytest.raises(UnavailableError, match="forked while")
        with refusal if busy else nullcontext():
            (job,) = submit([new_request([])])
            assert len(job.result().tokens) == 30

    process = multiprocessing.get_context("fork").Process(target=child)
    with scheduler.between_rounds():  # the child gets this lock held, as it is during a round
        process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_thread_outlives_the_main_one_and_a_running_round_does_not_outlive_python(target):
    program = f"""
import sys, threading
sys.modules["torch"] = None
import foretell
llm = foretell.load({target!r}, draft=None)
def work():
    global unread
    threading.main_thread().join()
    print(len(llm.generate("a", max_tokens=5, ignore_eos=True).tokens))
    next(unread := llm.stream("a", ignore_eos=True))
threading.Thread(target=work).start()
"""
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=90
    )
    assert (ran.returncode, ran.stdout) == (0, "5\n"), ran.stderr
