"""What this process may use of its machine, container and job limits included."""

import ctypes
import math
import os
import platform
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The number of CPUs that both the affinity mask and the CPU quota allow."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = [_numbers(folder / "cpu.max") for folder in _groups("")]
    quotas += [_numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us") for folder in _groups("cpu")]
    counts += [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min(counts)


def total_memory() -> int:
    """Bytes of host memory, or the memory limit where that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += _numbers(*(folder / "memory.max" for folder in _groups("")))
    limits += _numbers(*(folder / "memory.limit_in_bytes" for folder in _groups("memory")))
    return min(limits)


def keep_freed_memory() -> None:
    """Has glibc reuse freed memory for the rest of this process, instead of handing it back to the system.

    Otherwise each pass of a model on a CPU gets fresh pages for its activations, and faults on every one.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def _groups(controller: str) -> list[Path]:
    """This process's control group and its ancestors, whose limits all apply. Version 2 names no controller."""
    root = _CGROUP / controller
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            return [root / folder for folder in (relative, *relative.parents)]
    return [root]


def _numbers(*files: Path) -> list[int]:
    """The limits in these files. "max" and -1 mean that there is none."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
