"""The cores and memory that this process may use."""

import math
import os
import sys
from pathlib import Path

import psutil

from foretell.core.errors import ForetellError

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*files: Path) -> list[int]:
    """The positive numbers in those of the files that exist; "max" and -1 mean no limit."""
    words = (word for file in files if file.exists() for word in file.read_text().split())
    return [int(word) for word in words if word.isdigit()]


def default_threads(cgroup: Path = CGROUP) -> int:
    """One for each physical core, within the affinity mask and the container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    files = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    match _numbers(*(cgroup / file for file in files)):
        case [quota, period]:
            limits.append(math.ceil(quota / period))
    return min(limits)


def check_memory(name: str, needed: int, cgroup: Path = CGROUP) -> None:
    memory = psutil.virtual_memory()
    # macOS makes room by compressing, so what it reports as available is far too little.
    limits = [memory.total if sys.platform == "darwin" else memory.available]
    used = psutil.Process().memory_info().rss
    files = (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
    limits += [limit - used for limit in _numbers(*files)]
    if needed > min(limits):
        raise ForetellError(
            f"the weights of {name} need {needed / 1e9:.1f} GB of memory and "
            f"{max(0, min(limits)) / 1e9:.1f} GB is free; int8 or int4 weights need less"
        )
