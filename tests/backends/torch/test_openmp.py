import multiprocessing
import sys
import time

import psutil
import pytest
import torch

import foretell

import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is GNU's OpenMP")


@pytest.fixture
def llm(reference):
    with foretell.load(reference, tokenizer=tiny.tokenizer(), draft=None, threads=2) as loaded:
        yield loaded


def threads():
    time.sleep(0.2)  # a helper that has been let go takes a moment to end
    return {thread.id for thread in psutil.Process().threads()}


def test_neither_the_caller_nor_an_idle_engine_keeps_helpers(llm):
    before = threads()
    llm.generate([1, 2, 3], max_tokens=2)
    (engine,) = threads() - before
    torch.ones(1 << 20).exp_()
    assert len(threads() - before) == 2
    llm.generate([1, 2, 3], max_tokens=2)
    assert threads() - before == {engine}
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
