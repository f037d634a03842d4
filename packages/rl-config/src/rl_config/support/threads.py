"""Keeps torch's threads from slowing each other down when other programs use the same cores.

Between operations OpenMP's threads spin. That is the fastest way to wait on a quiet machine. On a busy one they spin
for a thread that has no core, and a run takes several times as long as with one thread. So while cores are short they
sleep instead. Their number never changes, because it decides how sums are rounded, and runs must repeat.
"""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_TICK_SECONDS = 0.2
# In cores. Below this, what others use can't be told from the kernel's coarse accounting.
_NOISE = 0.4


@contextlib.contextmanager
def sharing_cores(threads: int) -> Iterator[None]:
    """Inside, the calling thread's team of `threads` adapts to the load. It needs Linux, and GNU OpenMP loaded."""
    if threads < 2 or not Path("/proc/stat").exists() or not (openmp := _gnu_openmp()):
        yield
        return
    ended, team = threading.Event(), _Team(openmp, threads)
    watcher = threading.Thread(target=team.watch, args=(ended,), name="rl-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


class _Team:
    def __init__(self, openmp: ctypes.CDLL, threads: int) -> None:
        self._openmp, self._threads = openmp, threads
        self._leader, self._cores = threading.get_native_id(), os.sched_getaffinity(0)
        self._moved: set[int] = set()

    def watch(self, ended: threading.Event) -> None:
        free = _free_cores(self._cores, ended)
        for count in free:
            if count < self._threads - _NOISE:
                self._give_way(count, free)

    def _give_way(self, count: float, free: Iterator[float]) -> None:
        """Returns when there are enough cores again."""
        with _without_spinning(self._openmp, len(self._cores)):
            try:
                while count < self._threads - _NOISE:
                    if count < 2 - _NOISE:
                        self._gather()
                    else:
                        self._spread()
                    count = next(free, self._threads)
            finally:
                self._spread()

    def _gather(self) -> None:
        """With one core to use, taking turns on it is quicker than waiting for a share of another.

        Python's threads stay free, so that the kernel still finds the leader the best core, and so that no child
        process inherits a single one.
        """
        with contextlib.suppress(OSError):
            core = int(Path(f"/proc/self/task/{self._leader}/stat").read_text().rpartition(")")[2].split()[36])
            native = set(map(int, os.listdir("/proc/self/task"))) - {known.native_id for known in threading.enumerate()}
            name = _name_of(self._leader)
            for thread in native:
                with contextlib.suppress(OSError):
                    # OpenMP's threads keep the name of the one that started them, and other libraries rename theirs.
                    if _name_of(thread) == name:
                        os.sched_setaffinity(thread, {core})
                        self._moved.add(thread)

    def _spread(self) -> None:
        while self._moved:
            if Path(f"/proc/self/task/{(thread := self._moved.pop())}").exists():
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread, self._cores)


def _name_of(thread: int) -> bytes:
    return Path(f"/proc/self/task/{thread}/comm").read_bytes()


def _free_cores(cores: set[int], ended: threading.Event) -> Iterator[float]:
    """For each tick, how many of `cores` other processes left unused."""
    began, used = time.monotonic(), _seconds_of_others(cores)
    while not ended.wait(_TICK_SECONDS):
        now, total = time.monotonic(), _seconds_of_others(cores)
        yield len(cores) - (total - used) / (now - began)
        began, used = now, total


def _seconds_of_others(cores: set[int]) -> float:
    """The time that other processes have run on `cores`, apart from a constant."""
    names = {f"cpu{core}" for core in cores}
    rows = (line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu"))
    ticks = sum(int(user) + int(nice) + int(system) for name, user, nice, system, *_ in rows if name in names)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


@contextlib.contextmanager
def _without_spinning(openmp: ctypes.CDLL, cores: int) -> Iterator[None]:
    """GNU OpenMP reads its wait policy once, when torch is imported, which may be long before a run begins.

    But its manual, under GOMP_SPINCOUNT, promises next to no spinning while it has more threads than cores. So a
    second team is started, and left idle. It ends with the thread that started it.
    """
    released = threading.Event()

    def hold() -> None:
        harmless = ctypes.CDLL(None).getpid
        openmp.GOMP_parallel(harmless, None, cores + 1, 0)
        released.wait()

    holder = threading.Thread(target=hold, name="rl-idle-team", daemon=True)
    holder.start()
    try:
        yield
    finally:
        released.set()
        holder.join()


def _gnu_openmp() -> ctypes.CDLL | None:
    """The copy that this process has loaded already."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
