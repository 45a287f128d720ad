import resource

import psutil
import pytest

from foretell.backends.machine import check_memory, default_threads, free_memory
from foretell.core.errors import ForetellError


def lay_out(root, listing, files):
    for name, text in {"proc/self/cgroup": listing, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


def test_threads_follow_a_containers_quota(tmp_path):
    unlimited = default_threads(tmp_path)
    assert default_threads(lay_out(tmp_path, "0::/", {"cpu.max": "max 100000"})) == unlimited
    assert default_threads(lay_out(tmp_path, "0::/a", {"a/cpu.max": "50000 100000"})) == 1


@pytest.mark.parametrize("limited", ["", "jobs/", "jobs/own/"])
def test_memory_follows_the_own_control_group_and_those_above(tmp_path, limited):
    files = {"jobs/memory.max": "max", "jobs/own/memory.max": "max"}
    files |= {f"{limited}memory.max": 9000, f"{limited}memory.current": 5000}
    files[f"{limited}memory.stat"] = "anon 4000\nactive_file 300\ninactive_file 700"
    assert free_memory(lay_out(tmp_path, "0::/jobs/own", files)) == 5000


def test_memory_follows_a_version_1_group(tmp_path):
    files = {"memory/a/memory.limit_in_bytes": 9000, "memory/a/memory.usage_in_bytes": 5000}
    assert free_memory(lay_out(tmp_path, "4:cpu,cpuacct:/b\n3:memory:/a", files)) == 4000


def test_memory_follows_the_machine_and_the_address_space(monkeypatch):
    with pytest.raises(ForetellError, match=r"huge need 9000\.0 GB"):
        check_memory("huge", 9 * 10**12)
    space = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (space, space))
    assert free_memory() == pytest.approx(10**8, rel=0.1)
