"""The cores and memory that this process may use."""

import ctypes
import math
import os
import sys
from pathlib import Path

import psutil

from foretell.core.errors import TooLargeError
from foretell.core.system import address_space_limit, c_function

ROOT = Path("/")

# A control group's limit, its use, and the statistics that count what the system can take back.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []


def _numbers(*files: Path) -> list[int]:
    """The positive numbers in those of the files that exist; "max" and -1 mean no limit."""
    return [int(word) for file in files for word in _words(file) if word.isdigit()]


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's control group and those above it. Version 2's controller has no name."""
    mount, own = root / "sys/fs/cgroup" / controller, Path()
    if (listing := root / "proc/self/cgroup").exists():
        for line in listing.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    return [mount / each for each in (own, *own.parents)]


def _performance_cores() -> int:
    """On Apple silicon, whose efficiency cores would hold up every fork-join. Elsewhere it is 0."""
    count, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    if ask := c_function("sysctlbyname"):
        name = b"hw.perflevel0.physicalcpu"
        ask(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
    return count.value


def default_threads(root: Path = ROOT) -> int:
    """One for each physical core, within the affinity mask and the control groups' quotas."""
    limits = [_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        limits.append(len(psutil.Process().cpu_affinity()))
    for group in (*_cgroups(root, ""), *_cgroups(root, "cpu")):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _numbers(*(group / file for file in files)):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def free_memory(root: Path = ROOT) -> int:
    """Bytes that it could still take, within its control groups' and address space's limits."""
    system, own = psutil.virtual_memory(), psutil.Process().memory_info()
    # macOS makes room by compressing, so what it reports as available is far too little.
    rooms = [system.total - own.rss if sys.platform == "darwin" else system.available]
    if (space := address_space_limit()) is not None:
        rooms.append(space - own.vms)
    for controller, (limit_file, use_file, reclaimable) in _MEMORY_FILES.items():
        for group in _cgroups(root, controller):
            match _numbers(group / limit_file, group / use_file):
                case [limit, used]:
                    words = _words(group / "memory.stat")
                    statistics = dict(zip(words[::2], words[1::2], strict=True))
                    files = sum(int(statistics.get(name, 0)) for name in reclaimable)
                    rooms.append(limit - used + files)
    return max(0, int(min(rooms)))


def own_memory() -> int:
    """Bytes that this process holds."""
    return int(psutil.Process().memory_info().rss)


def return_freed_memory() -> None:
    """glibc keeps what a tokenizer took while it was being built, which can be 100 MB."""
    if trim := c_function("malloc_trim"):
        trim(0)


def check_memory(name: str, needed: int) -> None:
    if needed > (free := free_memory()):
        sizes = f"{needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free"
        raise TooLargeError(f"the weights of {name} need {sizes}", free)
