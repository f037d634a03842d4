"""The run's handle on one host process. It keeps the time limits, and kills a host that is frozen."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_config import ConfigError
from rl_config.support.process import IMPORT_SECONDS, ChildProcess, located
from rl_config.support.terminal import printable
from rl_rollout.hosts.protocol import (
    EXIT_SECONDS,
    HEARTBEAT_SECONDS,
    INTERRUPT,
    OUR_FOLDER,
    Blocked,
    Call,
    Load,
    Loaded,
    Opening,
    Reply,
    Started,
    Stop,
)

log = logging.getLogger(__name__)

# How long after its `Stop` a call in an exclusive host gets the signal, and how long it then has to end.
_SIGNAL_AFTER_SECONDS, _SIGNAL_SECONDS = 0.3, 2.0


@dataclass(frozen=True)
class Loss:
    """How a host was lost."""

    crash: str | None
    """How the process ended. None if it was killed because a call couldn't be stopped."""
    stack: str
    suspects: frozenset[int]
    """The sessions whose calls may have done it."""


@dataclass
class _Call:
    session: int
    reply: asyncio.Future[Reply | Loss] = field(default_factory=asyncio.Future)
    thread: int | None = None
    started_at: float | None = None


class Host:
    """Everything here runs on the pool's event loop."""

    def __init__(self, request: Load, import_path: Sequence[str], limit_seconds: float) -> None:
        self.exclusive = request.exclusive
        self.sessions: set[int] = set()
        self.retiring = False
        """Whether a call was left running in it. It gets no more sessions, and ends after its last."""
        self.loss: Loss | None = None
        self.ended = asyncio.Event()
        self._request, self._limit = request, limit_seconds
        self._process = ChildProcess("rl_rollout.hosts.worker", import_path, EXIT_SECONDS)
        self._ids = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._ending = False

    @property
    def is_usable(self) -> bool:
        return not (self.retiring or self._ending or self.loss or self._process.has_exited())

    async def load(self) -> Any:
        """Returns the program's description. It raises `ConfigError` if the user's code doesn't load."""
        try:
            await self._process.connect()
            self._process.send(self._request)
            try:
                async with asyncio.timeout(IMPORT_SECONDS):
                    loaded: Loaded | None = await self._process.receive()
            except TimeoutError:
                loaded, problem = None, f"took more than {IMPORT_SECONDS:g} s"
            else:
                if self.loss:  # The pool has closed meanwhile.
                    raise asyncio.CancelledError
                problem = "" if loaded else f"ended the host process ({self._process.kill()})"
            if not loaded:
                stack = await self._process.stack(OUR_FOLDER)
                raise ConfigError(located(f"Loading {self._request.key} {problem}", stack))
            if loaded.error:
                raise ConfigError(loaded.error)
        except BaseException:
            self._kill(Loss(None, "", frozenset()))
            raise
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]
        return loaded.description

    async def call(
        self,
        session: int,
        method: str,
        arguments: bytes,
        opening: Opening | None = None,
        idle_seconds: Callable[[], float] | None = None,
    ) -> Reply | Loss:
        """Stops the call at its time limit, or if this is cancelled. With `idle_seconds`, only that time counts."""
        if self.loss:
            return self.loss
        number = next(self._ids)
        self._calls[number] = call = _Call(session)
        self._process.send(Call(number, session, method, arguments, opening))
        try:
            while not call.reply.done():
                # A call that waits in line while another holds the interpreter isn't charged for that.
                spent = time.monotonic() - call.started_at if call.started_at else 0.0
                if idle_seconds:
                    spent = min(spent, idle_seconds())
                if spent >= self._limit:
                    break
                await asyncio.wait([call.reply], timeout=self._limit - spent)
        finally:
            if not call.reply.done():
                self._stop(number, call)
        return await asyncio.shield(call.reply)

    async def settled(self, session: int) -> None:
        """Waits for a call of the session that was cancelled, and is being stopped."""
        if replies := [call.reply for call in self._calls.values() if call.session == session]:
            await asyncio.wait(replies)

    async def end(self) -> None:
        """Lets the host close its sessions and exit, and then kills what is left of it."""
        if self._tasks and not self._ending and not self.loss:
            self._ending = True
            self._process.hang_up()
            deadline = time.monotonic() + EXIT_SECONDS
            while not self._process.has_exited() and not self.loss and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        elif self._ending:
            await self.ended.wait()
        self._kill(Loss(None, "", frozenset()))

    def _stop(self, number: int, call: _Call) -> None:
        def interrupt() -> None:
            # The host reads no message while the call holds the GIL, but most such calls look for signals.
            if not call.reply.done():
                self._process.send_signal(INTERRUPT)

        self._process.send(Stop(number))
        if self.exclusive:
            asyncio.get_running_loop().call_later(_SIGNAL_AFTER_SECONDS, interrupt)

    async def _read(self) -> None:
        while (message := await self._process.receive()) is not None:
            if isinstance(message, Blocked):
                culprit = self._calls.get(message.id or 0)
                self._lose(None, message.stack, [culprit] if culprit else self._running())
                return
            if not (call := self._calls.get(message.id)):
                continue
            if isinstance(message, Started):
                call.thread, call.started_at = message.thread, time.monotonic()
            elif message.abandoned and self.exclusive:
                self._lose(None, message.stopped_at, [call])
                return
            else:
                self.retiring |= message.abandoned
                self._calls.pop(message.id).reply.set_result(message)
        if not self._ending:
            await self._crashed()

    async def _watch(self) -> None:
        allowed = self._limit + (_SIGNAL_SECONDS if self.exclusive else HEARTBEAT_SECONDS)
        overdue = None
        # The socket stays open after a crash if the user's code has forked, so the process is checked too.
        while not self._process.has_exited():
            beat = self._process.status()[1]
            # The second look gives the host time to wake, if the whole job was suspended.
            if beat == overdue:
                busy = await self._busiest_call()
                stack = await self._process.stack(OUR_FOLDER, busy.thread if busy else None)
                self._lose(None, stack, [busy] if busy else self._running())
                return
            overdue = beat if time.monotonic() - beat > allowed else None
            await asyncio.sleep(HEARTBEAT_SECONDS)
        if not self._ending:
            await self._crashed()

    async def _crashed(self) -> None:
        crash = self._process.kill()
        self._lose(crash, await self._process.stack(OUR_FOLDER), self._running())

    def _running(self) -> list[_Call]:
        return [call for call in self._calls.values() if call.thread]

    async def _busiest_call(self) -> _Call | None:
        """The call whose thread computes while the host is frozen. The other threads only wait for the GIL."""
        calls = self._running()
        before = [_cpu_ticks(self._process.pid, call.thread) for call in calls]
        await asyncio.sleep(HEARTBEAT_SECONDS)
        used = [_cpu_ticks(self._process.pid, call.thread) - ticks for call, ticks in zip(calls, before, strict=True)]
        return calls[used.index(max(used))] if used and max(used) > 1 else None

    def _lose(self, crash: str | None, stack: str, suspects: list[_Call]) -> None:
        if not self.exclusive and not self._ending and not self.loss:
            event = f"ended ({crash})" if crash else "was killed, since a call in it couldn't be stopped"
            message = f"The host process of {self._request.key} {event}. Its {len(self.sessions)} episodes start again"
            log.warning("%s", printable(f"{message}. It was at:\n{stack}" if stack else f"{message}."))
        self._kill(Loss(crash, stack, frozenset(call.session for call in suspects)))

    def _kill(self, loss: Loss) -> None:
        if self.loss:
            return
        self.loss = loss
        self._process.kill()
        self._process.release()
        for task in self._tasks:
            task.cancel()
        while self._calls:
            self._calls.popitem()[1].reply.set_result(loss)
        self.ended.set()


def _cpu_ticks(pid: int, thread: int | None) -> int:
    """0 where there is no /proc."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/task/{thread}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])
    return 0
