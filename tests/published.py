"""A pytest plugin for the few tests that need a published model. No other test can download."""

import pytest
from huggingface_hub import constants

from foretell.checkpoints.hub import RefusedModelError
from foretell.runtime import downloads
from foretell.runtime.sources import Source

_SKIPPED = "the hub refuses "


@pytest.fixture
def published():
    """Fetches a model and returns its name. It skips the test only if the hub refuses that model:
    a missing network, a rate limit or any other error is a failure."""

    def fetch(name, *, weights=True):
        try:
            source = Source.find(name)
            if weights:
                downloads.fetch(source)
        except RefusedModelError:
            pytest.skip(_SKIPPED + name)
        return name

    return fetch


@pytest.fixture(autouse=True)
def no_downloads(request, tmp_path_factory, monkeypatch):
    """Without `published`, a test and its subprocesses see no hub and an empty cache."""
    if "published" not in request.fixturenames:
        empty = str(tmp_path_factory.getbasetemp() / "empty-hub-cache")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", empty)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", empty)


def pytest_terminal_summary(terminalreporter):
    skips = [
        f"{report.nodeid}: {reason}"
        for report in terminalreporter.getreports("skipped")
        if (reason := report.longrepr[2].removeprefix("Skipped: ")).startswith(_SKIPPED)
    ]
    if skips:
        terminalreporter.section("skipped for want of a published model", yellow=True)
        terminalreporter.line("\n".join(skips))
