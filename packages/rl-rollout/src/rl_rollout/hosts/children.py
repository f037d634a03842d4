"""Follows the processes that an episode starts through `subprocess`, so that they can end with it."""

import functools
import gc
import subprocess
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from rl_config.support.process import descendants, kill_all

type Process = subprocess.Popen[Any]


class Children:
    """The processes of one session.

    One whose `Popen` is still held after the session, as by a module's variable, is shared by all episodes. It stays
    until that is dropped or the host ends.
    """

    def __init__(self) -> None:
        self.held: weakref.WeakSet[Process] = weakref.WeakSet()
        self._dropped: list[Process] = []
        self._ended = False

    def drop(self, process: Process) -> None:
        """Takes a running process of which the user's code has let go."""
        if self._ended:
            kill([process])
            process.wait()
        else:
            self._dropped.append(process)

    def end(self) -> None:
        self._ended = True
        while self._dropped:
            self.drop(self._dropped.pop())
        if any(process.returncode is None for process in self.held):
            # The environment that holds them may be part of a cycle.
            gc.collect()


def kill(processes: Iterable[Process]) -> None:
    for process in list(processes):
        if process.returncode is None:
            kill_all([process.pid, *descendants(process.pid)])


def follow_processes(on_start: Callable[[Process], Children | None]) -> None:
    """From now on `on_start` hears of each new process, and says whose it is."""
    start, finalize = subprocess.Popen.__init__, subprocess.Popen.__del__

    @functools.wraps(start)
    def followed_start(process: Any, *arguments: Any, **keywords: Any) -> None:
        start(process, *arguments, **keywords)
        if children := on_start(process):
            children.held.add(process)
            process.rl_stack_children = children

    def followed_finalize(process: Any) -> None:
        children = getattr(process, "rl_stack_children", None)
        if children and process.poll() is None:
            children.drop(process)
        else:
            finalize(process)

    subprocess.Popen.__init__ = followed_start  # type: ignore[method-assign, assignment]
    subprocess.Popen.__del__ = followed_finalize  # type: ignore[method-assign]
