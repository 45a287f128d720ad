import pytest

from foretell.backends.machine import check_memory, default_threads
from foretell.core.errors import ForetellError


def test_threads_follow_a_containers_quota(tmp_path):
    unlimited = default_threads(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert default_threads(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert default_threads(tmp_path) == 1


def test_memory_follows_the_machine_and_the_container(tmp_path):
    with pytest.raises(ForetellError, match=r"huge need 9000\.0 GB"):
        check_memory("huge", 9 * 10**12, tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    check_memory("small", 10**6, tmp_path)
    (tmp_path / "memory.max").write_text("1000\n")
    with pytest.raises(ForetellError, match="GB is free"):
        check_memory("small", 10**6, tmp_path)
