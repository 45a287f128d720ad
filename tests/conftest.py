import time

import pytest
import transformers

import foretell
from foretell.backends.native import _core

import fakes
import tiny

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def reference():
    """The transformers model that `target` holds."""
    return tiny.model()


@pytest.fixture(scope="session")
def target(reference, tmp_path_factory):
    return tiny.save(reference, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(reference, tmp_path_factory):
    return tiny.save(tiny.blurred(reference), tmp_path_factory.mktemp("draft"))


@pytest.fixture(autouse=True)
def simulated_clock(request, monkeypatch):
    """Tests of the loop run on the fake models' time, so the policy decides alike on every run."""
    if request.path.parent.name in ("engine", "drafters"):
        monkeypatch.setattr(time, "perf_counter", lambda: fakes.CLOCK.now)


@pytest.fixture
def llm(target):
    with foretell.load(target, draft=None, device="cpu") as loaded:
        yield loaded


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FORETELL_ISA", request.param)
    return request.param
