"""torch's real threads, under a load that is scripted, since the machine's own can't be chosen."""

import os
import queue
import subprocess
import sys
import threading

import pytest
import torch

from rl_config.support import threads
from rl_config.support.threads import sharing_cores


@pytest.fixture(autouse=True)
def two_cores():
    assert len(os.sched_getaffinity(0)) >= 2, "These tests need two cores."


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def leave_free(monkeypatch):
    """A function that reports so many free cores, and returns when that has been acted on."""
    reports = queue.Queue()

    def scripted(cores, ended):
        while not ended.is_set():
            try:
                yield reports.get(timeout=0.01)
                reports.task_done()
            except queue.Empty:
                pass

    monkeypatch.setattr(threads, "_free_cores", scripted)
    return lambda count: (reports.put(count), reports.join())


def confined():
    """How many of this process's threads may use only one core."""
    count = 0
    for thread in os.listdir("/proc/self/task"):
        try:
            count += len(os.sched_getaffinity(int(thread))) == 1
        except ProcessLookupError:
            continue
    return count


def idle_team():
    return "rl-idle-team" in [thread.name for thread in threading.enumerate()]


def test_threads_give_way_while_cores_are_short_and_results_stay_the_same(two_threads, leave_free):
    numbers, cores = torch.randn(2**20), os.sched_getaffinity(0)
    wanted = numbers.sum()
    with sharing_cores(2):
        for free, asleep, gathered in [(2, False, False), (1, True, True), (1.9, False, False), (0.2, True, True)]:
            leave_free(free)
            assert (idle_team(), confined() > 0) == (asleep, gathered)
            assert numbers.sum().equal(wanted)
            assert (torch.get_num_threads(), os.sched_getaffinity(0)) == (2, cores)
    assert (idle_team(), confined()) == (False, 0)


def test_another_process_counts_as_load():
    cores = os.sched_getaffinity(0)
    before = threads._seconds_of_others(cores)
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert threads._seconds_of_others(cores) - before > 0.3
