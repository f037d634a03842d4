"""The parent's handle on one worker process."""

import asyncio
import fcntl
import glob
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rl_reward.protocol import DUMP_STACK, LENGTH, STATUS, frame
from rl_reward.tracebacks import dumped_at

# Not multiprocessing: its spawn method would run the user's `__main__` again.
_PROGRAM = (
    "import json, sys; sys.path[:], fds = json.loads(sys.argv.pop()); from rl_reward.worker import main; main(*fds)"
)
_lifelines: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


# A fork of the parent, such as a data loader's, must not keep the workers alive.
os.register_at_fork(after_in_child=_drop_lifelines)


class WorkerProcess:
    """A worker in a session of its own: the terminal's Ctrl-C doesn't reach it, and it can be killed as a group."""

    def __init__(self, import_path: Sequence[str]) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, channel = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(channel)
            self._status = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            self._status.write(STATUS.pack(0, 0))
            watched, held = os.pipe()
            theirs.callback(os.close, watched)
            _lifelines.add(ours.enter_context(open(held, "wb", buffering=0)))
            descriptors = (channel.fileno(), self._status.fileno(), watched)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, json.dumps([import_path, descriptors])],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=descriptors,
                start_new_session=True,
            )
            if sys.platform == "linux":
                # However the parent ends, its end of the pipe closes, and then the kernel kills the worker's group.
                # A watching thread in the worker couldn't act while a reward holds the GIL.
                fcntl.fcntl(watched, fcntl.F_SETOWN, -self._process.pid)
                fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            self._resources = ours.pop_all()

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._resources.callback(self._writer.transport.abort)

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self) -> Any:
        """The next message, or None once the worker has gone."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def status(self) -> tuple[int, float]:
        """The call that holds the worker's main thread (0 for none), and since when."""
        call, since = STATUS.unpack(os.pread(self._status.fileno(), STATUS.size, 0))
        return call, since

    async def stack(self) -> str:
        """Where the worker is, or where it crashed. Empty if it can't tell."""
        if not self.has_exited():
            self._process.send_signal(DUMP_STACK)
            await asyncio.sleep(0.1)
        return dumped_at(os.pread(self._status.fileno(), 1 << 16, STATUS.size).decode(errors="replace"))

    def kill(self) -> str:
        """End the worker and what it started. Returns how it ended, which tells of a crash that came first."""
        # Descendants that have left the group can only be found while their parents live.
        strays = [] if self.has_exited() else _descendants(self._process.pid)
        for pid in (-self._process.pid, *strays):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            code = -signal.SIGKILL
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def release(self) -> None:
        self._resources.close()


def _descendants(pid: int) -> list[int]:
    children: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            children += map(int, Path(listing).read_text().split())
    return children + [pid for child in children for pid in _descendants(child)]
