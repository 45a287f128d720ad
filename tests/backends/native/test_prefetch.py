"""The trial of prefetch distances."""

import os

import platformdirs
import pytest

from foretell.backends.native import prefetch
from foretell.runtime.building import Target, ThreadPool
from foretell.settings.spec import ModelSpec


@pytest.fixture
def trials(monkeypatch, tmp_path):
    """Counts them. The tiny model is large enough for one, and the last choice is the fastest."""
    held, fastest, seconds = [], prefetch._fastest, prefetch._seconds_a_byte
    turns = iter(range(10**6))

    def spy(*arguments):
        held.append(fastest(*arguments))
        return held[-1]

    def rigged(*arguments):
        assert seconds(*arguments) > 0
        return -(next(turns) % len(prefetch.CHOICES))

    monkeypatch.setenv("FORETELL_ISA", "portable")  # avx2 holds no trial
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(prefetch, "_fastest", spy)
    monkeypatch.setattr(prefetch, "_seconds_a_byte", rigged)
    monkeypatch.setattr(prefetch, "_LEAST_BYTES", 1)
    monkeypatch.setattr(prefetch, "_TURN_BYTES", 1 << 16)
    return held


def test_the_trial_is_remembered_until_it_is_damaged_or_old(target, trials, tmp_path):
    def load(threads=1):
        assert Target.load(ModelSpec(target), ThreadPool(threads)).model
        return len(trials)

    assert [load(), load()] == [1, 1]
    assert trials == [prefetch.CHOICES[-1]]
    [file] = (tmp_path / "foretell/prefetch").iterdir()
    file.write_bytes(b"\xff")
    assert [load(), load()] == [2, 2]
    os.utime(file, (0, 0))
    assert [load(), load(), load(threads=2)] == [3, 3, 4]


def test_a_cache_folder_that_cannot_be_written_costs_only_the_trial(target, trials, tmp_path):
    (tmp_path / "foretell").write_text("a file in the folder's place")
    assert Target.load(ModelSpec(target)).model
    assert len(trials) == 1
