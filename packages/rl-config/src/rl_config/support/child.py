"""The inside of a `ChildProcess`, and what the two sides share: messages on a socket, and a status file.

The status file tells the parent about a child that can't answer. It starts with a number and a time, which the child
sets. faulthandler appends a stack on a crash or on `DUMP_STACK`.
"""

import faulthandler
import importlib
import os
import pickle
import signal
import socket
import struct
import threading
from typing import Any

LENGTH = struct.Struct("Q")
STATUS = struct.Struct("Qd")
DUMP_STACK = signal.SIGUSR2


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


class Parent:
    """A child's connection to the process that started it. Any thread may send."""

    def __init__(self, channel: int, status: int) -> None:
        self._socket = socket.socket(fileno=channel)
        self._status = status
        self._pid = os.getpid()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any) -> None:
        if os.getpid() != self._pid:
            # The user's code forked, and its child came back here.
            os._exit(1)
        data = frame(message)
        with self._sending:
            self._socket.sendall(data)

    def receive(self) -> Any:
        """The next message. It raises EOFError once the parent has hung up or gone."""
        (size,) = LENGTH.unpack(self._read(LENGTH.size))
        return pickle.loads(self._read(size))

    def set_status(self, number: int, seconds: float) -> None:
        os.pwrite(self._status, STATUS.pack(number, seconds), 0)

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                chunk = self._socket.recv(min(size - len(data), 1 << 20))
            except ConnectionError:
                raise EOFError from None
            if not chunk:
                raise EOFError
            data += chunk
        return data


def main(module: str, channel: int, status: int, lifeline: int) -> None:
    for descriptor in (channel, status, lifeline):
        os.set_inheritable(descriptor, False)
    # A job scheduler signals every process, and the parent still has a step to finish. A handler is used because
    # subprocesses would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    # So that `terminate()` still ends a process that the user's code has forked.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.enable(status, all_threads=False)
    faulthandler.register(DUMP_STACK, status, all_threads=False)
    importlib.import_module(module).main(Parent(channel, status))
