"""What a host and the run say to each other.

The run sends `Load` and gets `Loaded`. After that each `Call` is answered by one `Reply`, in any order. When the run
hangs up, the host closes its sessions and exits. Its status is the time of its last heartbeat.
"""

import os
import signal
from typing import Any, NamedTuple, Protocol

from rl_rollout.hosts.failure import Failure

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
HEARTBEAT_SECONDS = 0.25
# How long a host has for closing its sessions and exiting.
EXIT_SECONDS = 10
# Interrupts the call on the main thread of an exclusive host. Job schedulers have their uses for SIGUSR1.
INTERRUPT = signal.SIGURG


class Program(Protocol):
    """The user's code, as a host runs it. It is pickled, and its methods run in the host.

    Methods of a program and its sessions are sync, and pass what the user's code returns through `calls.wait`. They
    return plain data, since the run never imports the user's modules.
    """

    def load(self) -> None:
        """Imports the code, on the main thread. It may raise `ConfigError`."""

    def describe(self) -> Any:
        """Checks the code, and tells what the run needs to know of it. Only the first host is asked."""

    def session(self, *arguments: Any) -> Any:
        """One episode's state. A `Call` names one of its methods, and the last is always `close`."""


class Load(NamedTuple):
    program: bytes
    key: str
    """The setting that messages name."""
    exclusive: bool
    """Whether the host serves one session at a time, on its main thread."""
    describe: bool


class Loaded(NamedTuple):
    description: Any = None
    error: str | None = None


class Opening(NamedTuple):
    arguments: bytes
    """For `Program.session`."""
    stateful: bool
    """Whether the session has an environment or an agent, whose child processes end with it."""


class Call(NamedTuple):
    id: int
    session: int
    method: str
    arguments: bytes
    opening: Opening | None
    """Set in the first call of a session."""


class Stop(NamedTuple):
    id: int


class Started(NamedTuple):
    id: int
    thread: int
    """Its native id."""


class Reply(NamedTuple):
    id: int
    value: Any = None
    failure: Failure | None = None
    stopped_at: str | None = None
    """The stack of a call that ran until its `Stop`."""
    abandoned: bool = False
    """Whether it still runs, so that only the host's end will end it."""
    needs_main_thread: bool = False


class Blocked(NamedTuple):
    """The event loop that all sessions share is held by a call, so the host is of no more use."""

    id: int | None
    stack: str
