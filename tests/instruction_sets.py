"""A plugin, so that the kernels' tests can run on a wheel without torch."""

import pytest

from foretell.backends.native import _core


@pytest.fixture(params=_core.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FORETELL_ISA", request.param)
    return request.param
