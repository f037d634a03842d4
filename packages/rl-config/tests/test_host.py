import os
import platform
import subprocess
import sys

import pytest

from rl_config.support import host

GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine of 64 GiB on which this process may run on 8 CPUs."""
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 64 * GIB // 4096}.get)
    return tmp_path


V1 = {"membership": "4:memory:/job\n3:cpu,cpuacct:/job\n", "cpu/job/cpu.cfs_period_us": 100000}
CASES = {
    "no control groups": ({}, 8, 64),
    "unlimited": ({"membership": "0::/\n", "cpu.max": "max 100000", "memory.max": "max"}, 8, 64),
    "container": ({"membership": "0::/\n", "cpu.max": "150000 100000", "memory.max": 4 * GIB}, 2, 4),
    "less than one CPU": ({"cpu.max": "10000 100000"}, 1, 64),
    "limits above the machine": ({"cpu.max": "1600000 100000", "memory.max": 128 * GIB}, 8, 64),
    "a parent's limit": (
        {"membership": "0::/a/b\n", "a/cpu.max": "300000 100000", "a/memory.max": GIB, "a/b/memory.max": 2 * GIB},
        3,
        1,
    ),
    "version 1": (V1 | {"cpu/job/cpu.cfs_quota_us": 400000, "memory/job/memory.limit_in_bytes": 2 * GIB}, 4, 2),
    "version 1, unlimited": (V1 | {"cpu/job/cpu.cfs_quota_us": -1, "memory/job/memory.limit_in_bytes": 2**63}, 8, 64),
}


@pytest.mark.parametrize(("files", "cpus", "gib"), CASES.values(), ids=CASES)
def test_the_tightest_limit_applies(machine, files, cpus, gib):
    for name, content in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(str(content))
    assert (host.usable_cpus(), host.total_memory()) == (cpus, gib * GIB)


def test_kept_memory_is_reused_without_page_faults():
    program = """
import resource
from rl_config.support.host import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
print(faults(), faults())
"""
    first, second = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert second < first / 10 or platform.libc_ver()[0] != "glibc"
