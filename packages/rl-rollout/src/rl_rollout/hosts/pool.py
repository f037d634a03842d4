"""The hosts of one program, and the sessions that episodes have in them.

All sessions share one host, and so its module state. A session that needs a main thread, or that may have cost the
others their host, runs alone in an exclusive host.
"""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from rl_config import ConfigError
from rl_config.support.event_loop import LoopThread
from rl_config.support.host import usable_cpus
from rl_config.support.pickling import dumps
from rl_config.support.process import import_path, located
from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_rollout.hosts.failure import Failure
from rl_rollout.hosts.host import Host, Loss
from rl_rollout.hosts.protocol import Load, Opening, Reply

log = logging.getLogger(__name__)

# How long an episode that is cancelled waits for its session to close. The closing goes on after that.
_CANCELLED_SECONDS = 2.0
# Each holds its own copy of what the user's code loads.
_MOST_EXCLUSIVE = 64


class HostLost(Exception):
    """The session's host is gone, and its state with it. The episode has to start again."""

    def __init__(self, *, suspect: bool) -> None:
        self.suspect = suspect
        """Whether its own call may have done it."""


class NeedsMainThread(Exception):
    """The call set an alarm, and has to be made again in a session that runs alone."""


class HostPool:
    """It has an event loop of its own, so that calls and their time limits go on while the model trains.

    `program` is a pickled `Program`, and `key` is the setting that messages name.
    """

    def __init__(self, program: bytes, key: str, limit_seconds: float, most_exclusive: int | None = None) -> None:
        self.key, self.limit_seconds = key, limit_seconds
        self.most_exclusive = min(most_exclusive or max(2 * usable_cpus(), 8), _MOST_EXCLUSIVE)
        self.keeps_exclusive = False
        """Whether exclusive hosts are needed all the time, so that idle ones are kept."""
        self._program, self._import_path = program, import_path()
        self._hosts: set[Host] = set()
        self._shared: asyncio.Task[tuple[Host, Any]] | None = None
        self._idle: list[Host] = []
        self._exclusive_slots = asyncio.Semaphore(self.most_exclusive)
        self._exclusive_wanted = 0
        self._endings: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count(1)
        self._closed = self._warned_of_close = False
        self.thread = LoopThread("rl-hosts", self._end_hosts_at_close)

    def describe(self) -> Any:
        """Starts the first host, and returns the program's description. It raises `ConfigError`."""

        async def first_host() -> Any:
            self._shared = asyncio.create_task(self._start(exclusive=False, describe=True))
            return (await self._shared)[1]

        return self.thread.submit(first_host()).result()

    def session(self, *arguments: Any, stateful: bool, alone: bool) -> "Session":
        """The `arguments` go to the program's `session`. It takes a host at its first call."""
        return Session(self, next(self._numbers), arguments, stateful, alone)

    def close(self) -> None:
        """Closes the sessions that are still open, and ends the hosts."""
        self.thread.close()

    async def acquire(self, session: int, alone: bool) -> Host:
        try:
            host = await (self._exclusive_host() if alone else self._shared_host())
        except (ConfigError, OSError) as error:
            raise Failure(f"A new host process didn't start: {error}", outage=True) from None
        host.sessions.add(session)
        return host

    def release(self, session: int, host: Host) -> None:
        host.sessions.discard(session)
        if host.exclusive:
            self._exclusive_slots.release()
            if host.is_usable and (self.keeps_exclusive or self._exclusive_wanted > len(self._idle)):
                self._idle.append(host)
                return
        if not host.sessions and (host.exclusive or not host.is_usable):
            ending = asyncio.create_task(host.end())
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)

    def warn_of_close(self, failure: Failure) -> None:
        if not self._warned_of_close:
            self._warned_of_close = True
            detail = printable(redacted(failure.detail))
            log.warning("%s: `close` failed. Further failures aren't shown. %s", self.key, detail)

    async def _shared_host(self) -> Host:
        while True:
            # One start serves all who wait for it, also if it fails.
            if self._shared is None or (self._shared.done() and not _is_usable(self._shared)):
                self._shared = asyncio.create_task(self._replace_shared())
            host, _ = await asyncio.shield(self._shared)
            if host.is_usable or host.loss:
                return host

    async def _replace_shared(self) -> tuple[Host, Any]:
        earlier = [host for host in self._hosts if not host.exclusive and not host.ended.is_set()]
        if earlier:
            with suppress(ConfigError):
                return await self._start(exclusive=False)
        # On import the code may take a port or a lock, which a retiring host still has.
        for host in earlier:
            await host.ended.wait()
        return await self._start(exclusive=False)

    async def _exclusive_host(self) -> Host:
        self._exclusive_wanted += 1
        try:
            await self._exclusive_slots.acquire()
        finally:
            self._exclusive_wanted -= 1
        try:
            while self._idle:
                if (host := self._idle.pop()).is_usable:
                    return host
            return (await self._start(exclusive=True))[0]
        except BaseException:
            self._exclusive_slots.release()
            raise

    async def _start(self, *, exclusive: bool, describe: bool = False) -> tuple[Host, Any]:
        if self._closed:
            raise asyncio.CancelledError
        host = Host(Load(self._program, self.key, exclusive, describe), self._import_path, self.limit_seconds)
        self._hosts = {host, *(other for other in self._hosts if not other.ended.is_set())}
        return host, await host.load()

    async def _end_hosts_at_close(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._closed = True
            await asyncio.gather(*(host.end() for host in self._hosts))


def _is_usable(start: asyncio.Task[tuple[Host, Any]]) -> bool:
    return not start.cancelled() and not start.exception() and start.result()[0].is_usable


class Session:
    """One episode's state in a host, as an async context manager that always closes it. It makes one call at a time."""

    def __init__(self, pool: HostPool, number: int, arguments: tuple[Any, ...], stateful: bool, alone: bool) -> None:
        self.alone = alone
        self._pool, self._number, self._arguments, self._stateful = pool, number, arguments, stateful
        self._host: Host | None = None
        self._used = False
        self._calling = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._used:
            return
        try:
            closing = asyncio.wrap_future(self._pool.thread.submit(self._close()))
        except RuntimeError:  # The pool is closed, and has closed all its sessions.
            return
        await asyncio.wait([closing], timeout=_CANCELLED_SECONDS if kind is asyncio.CancelledError else None)

    async def call(self, method: str, *arguments: Any, idle_seconds: Callable[[], float] | None = None) -> Any:
        """The result of a method of the program's session. It raises `Failure`, `HostLost` or `NeedsMainThread`.

        With `idle_seconds`, which is called on another thread, the time limit is for that time alone.
        """
        self._used = True
        return await self._pool.thread.run(self._call(method, pickle.dumps(arguments), idle_seconds))

    async def _call(self, method: str, arguments: bytes, idle_seconds: Callable[[], float] | None) -> Any:
        async with self._calling:
            opening = None
            if self._host is None:
                opening = self._opening()
                self._host = await self._pool.acquire(self._number, self.alone)
            host = self._host
            outcome = await host.call(self._number, method, arguments, opening, idle_seconds)
            if isinstance(outcome, Reply):
                return self._value(outcome, idle_seconds is not None)
            self._host = None
            self._pool.release(self._number, host)
            raise self._error_of(outcome, idle_seconds is not None)

    async def _close(self) -> None:
        async with self._calling:
            if not (host := self._host):
                return
            try:
                await host.settled(self._number)
                outcome = await host.call(self._number, "close", pickle.dumps(()))
                if isinstance(outcome, Reply):
                    self._value(outcome, False)
            except Failure as failure:
                self._pool.warn_of_close(failure)
            except NeedsMainThread:
                self._pool.warn_of_close(Failure("It sets an alarm, which only the other methods may do."))
            finally:
                self._pool.release(self._number, host)

    def _opening(self) -> Opening:
        try:
            return Opening(dumps(self._arguments), self._stateful)
        except Exception as error:
            raise Failure(f"The row can't be sent to a host process: {error}", outage=True) from None

    def _value(self, reply: Reply, idle: bool) -> Any:
        if reply.needs_main_thread:
            self._pool.keeps_exclusive = True
            raise NeedsMainThread
        if reply.stopped_at is not None:
            raise self._over_limit(reply.stopped_at, idle)
        if reply.failure:
            raise reply.failure
        return reply.value

    def _error_of(self, loss: Loss, idle: bool) -> Exception:
        suspect = self._number in loss.suspects
        if not (self.alone and suspect):
            # If there are very many, another try together costs less than a process for each.
            return HostLost(suspect=suspect and len(loss.suspects) <= self._pool.most_exclusive)
        if loss.crash:
            text = f"The call ended its process ({loss.crash})"
            failure = Failure(f"{text}.", located(text, loss.stack))
        else:
            failure = self._over_limit(loss.stack, idle)
        # Tools without an environment go on in a new host.
        failure.fatal = self._stateful
        return failure

    def _over_limit(self, stack: str, idle: bool) -> Failure:
        seconds = self._pool.limit_seconds
        text = f"It did nothing for {seconds:g} s" if idle else f"No result within {seconds:g} s"
        return Failure(f"{text}.", located(f"{text} (rollout.tool_timeout_seconds)", stack))
