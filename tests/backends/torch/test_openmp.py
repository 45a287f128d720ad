import ctypes
import multiprocessing
import sys
import threading
import time
from queue import SimpleQueue

import psutil
import pytest
import torch

import foretell
from foretell.backends.torch import openmp

import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it counts Linux's threads")
# LLVM's and Intel's runtimes put their helpers to sleep when paused, where GNU's ends them.
ENDS_HELPERS = not hasattr(ctypes.CDLL(None), "kmp_get_blocktime")


@pytest.fixture
def llm(reference):
    with foretell.load(reference, tokenizer=tiny.tokenizer(), draft=None, threads=2) as loaded:
        yield loaded


def threads():
    time.sleep(0.2)  # a helper that has been let go takes a moment to end
    return {thread.id for thread in psutil.Process().threads()}


def test_helpers_are_released_by_the_caller_and_then_by_the_idle_engine(llm, monkeypatch):
    releasers = SimpleQueue()
    monkeypatch.setattr(openmp, "_pause", lambda _: releasers.put(threading.current_thread().name))
    llm.generate([1, 2, 3], max_tokens=2)
    assert [releasers.get(timeout=30) for _ in range(2)] == ["MainThread", "foretell"]


@pytest.mark.skipif(not ENDS_HELPERS, reason="this OpenMP keeps its threads")
def test_neither_the_caller_nor_an_idle_engine_keeps_helpers(llm):
    llm.generate([1, 2, 3], max_tokens=2)
    before = threads()
    torch.ones(1 << 20).exp_()
    assert len(threads() - before) == 1
    llm.generate([1, 2, 3], max_tokens=2)
    assert threads() == before
    assert torch.get_num_threads() == 2


def test_a_forked_child_does_not_wait_for_its_parents_helpers(llm):
    torch.ones(1 << 20).exp_()
    child = multiprocessing.get_context("fork").Process(
        target=llm.generate, args=([1, 2, 3],), kwargs={"max_tokens": 2}
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
