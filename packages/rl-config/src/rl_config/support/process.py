"""A process for the user's code, which can be killed with all that it started, and never outlives its parent."""

import asyncio
import fcntl
import glob
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rl_config.support.child import DUMP_STACK, LENGTH, STATUS, frame

# The user's file may import torch, or load a model, from a slow disk.
IMPORT_SECONDS = 300.0
MACHINERY = ("<frozen ", *(os.path.dirname(str(module.__file__)) + os.sep for module in (asyncio, importlib)))
"""How the file names begin of frames that only lead to the user's code."""

# Not multiprocessing: its spawn method would run the user's `__main__` again.
_PROGRAM = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv.pop()); "
    "from rl_config.support.child import main; main(*arguments)"
)
_GUARD = """
trap "" INT TERM HUP
read _
seconds=$1
while [ "$seconds" -gt 0 ] && kill -0 "$2"; do sleep 1; seconds=$((seconds - 1)); done
kill -s KILL -- "-$2"
"""
_lifelines: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


# A fork of the parent, such as a data loader's, must not keep the children alive.
os.register_at_fork(after_in_child=_drop_lifelines)


def import_path() -> list[str]:
    """This process's `sys.path`, in a form that holds after a change of the working folder."""
    return [os.path.abspath(entry) for entry in sys.path]


class ChildProcess:
    """A process that runs `main(parent)` of `module`, with a `rl_config.support.child.Parent`.

    It has a session of its own, so the terminal's Ctrl-C doesn't reach it, and it can be killed as a group. If this
    process dies, the group is killed after `grace_seconds`, in which the child may clean up.
    """

    def __init__(self, module: str, import_path: Sequence[str], grace_seconds: int = 0) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, channel = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(channel)
            self._status = ours.enter_context(tempfile.TemporaryFile(buffering=0))
            self._status.write(STATUS.pack(0, 0))
            # However this process ends, its end of the pipe closes.
            watched, held = os.pipe()
            theirs.callback(os.close, watched)
            _lifelines.add(ours.enter_context(open(held, "wb", buffering=0)))
            descriptors = (channel.fileno(), self._status.fileno(), watched)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, json.dumps([import_path, [module, *descriptors]])],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=descriptors,
                start_new_session=True,
            )
            self.pid = self._process.pid
            # A shell or the kernel watches the pipe. A thread of the child couldn't act while a call holds the GIL.
            if grace_seconds:
                guard = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARD, "guard", str(grace_seconds), str(self.pid)],
                    stdin=watched,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                ours.callback(guard.wait)
                ours.callback(guard.kill)
            elif sys.platform == "linux":
                fcntl.fcntl(watched, fcntl.F_SETOWN, -self.pid)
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
        """The next message, or None once the child has gone."""
        try:
            (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None

    def hang_up(self) -> None:
        """Tells the child that no more messages will come."""
        with suppress(OSError):
            self._writer.write_eof()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def status(self) -> tuple[int, float]:
        """What the child last gave to `set_status`."""
        number, seconds = STATUS.unpack(os.pread(self._status.fileno(), STATUS.size, 0))
        return number, seconds

    async def stack(self, caller: str, thread: int | None = None) -> str:
        """Where the user's code is, or where it crashed. Empty if the child can't tell.

        `caller` is the folder of our code that calls it. `thread` is a native id, by default the main thread's.
        """
        if not self.has_exited():
            with suppress(ProcessLookupError):
                os.kill(thread or self.pid, DUMP_STACK)
            await asyncio.sleep(0.1)
        dump = os.pread(self._status.fileno(), 1 << 16, STATUS.size).decode(errors="replace")
        frames: list[str] = []
        # faulthandler lists the innermost frame first.
        for line in dump.splitlines():
            if caller in line:
                break
            if line.startswith("  File ") and not any(part in line for part in MACHINERY):
                frames.insert(0, line)
        return "\n".join(frames[-10:])

    def kill(self) -> str:
        """Ends the child and what it started. Returns how it ended, which tells of a crash that came first."""
        # Descendants that have left the group can only be found while their parents live.
        strays = [] if self.has_exited() else descendants(self.pid)
        kill_all([-self.pid, *strays])
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            code = -signal.SIGKILL
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def release(self) -> None:
        """Frees the socket and the files, after `kill`."""
        self._resources.close()


def located(message: str, stack: str) -> str:
    return f"{message}, at:\n{stack}" if stack else message


def descendants(pid: int) -> list[int]:
    children: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            children += map(int, Path(listing).read_text().split())
    return children + [pid for child in children for pid in descendants(child)]


def kill_all(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
