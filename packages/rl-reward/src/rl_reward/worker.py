"""The program that a worker process runs: load the functions, then call them on the main thread."""

import asyncio
import inspect
import os
import pickle
import select
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any

from rl_config import ConfigError
from rl_config.support.child import Parent
from rl_config.support.process import located
from rl_config.support.stand_ins import standing_in
from rl_reward.adapters import recognise
from rl_reward.conventions import Convention
from rl_reward.graders import verl
from rl_reward.graders.references import UnreadableReference
from rl_reward.protocol import LIST_SECONDS, Outcome, Reply, Request, failure, over_limit
from rl_reward.records import Score
from rl_reward.tracebacks import own_traceback, waiting_at


@dataclass
class _Call:
    request: Request
    started: float
    held_seconds: float = 0.0
    logged: dict[str, list[Any]] = field(default_factory=dict)


_CURRENT: ContextVar[_Call | None] = ContextVar("call", default=None)


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that knows which call holds the main thread, so that no call is blamed for another's blocking."""

    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent
        self._held_seconds = 0.0

    def free_time(self) -> float:
        """A clock that stands still while any call holds the thread."""
        return time.monotonic() - self._held_seconds

    @contextmanager
    def held_by(self, call: _Call | None) -> Iterator[None]:
        start = time.monotonic()
        self._parent.set_status(call.request.id if call else 0, start)
        try:
            yield
        finally:
            end = time.monotonic()
            self._parent.set_status(0, end)
            if call:
                call.held_seconds += end - start
                self._held_seconds += end - start

    def call_soon[*Ts](
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.Handle:
        # Every step of a task passes through here, and the tasks that a reward starts inherit its context.
        def step() -> None:
            with self.held_by(_CURRENT.get()):
                callback(*args)

        return super().call_soon(step, context=context)


class _Server:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._loop = _Loop(parent)
        self._tasks: set[asyncio.Task[None]] = set()
        self._functions: list[tuple[Callable[..., Any], dict[str, Any], Convention]] = []
        self._sources, self._limit = self._receive()

    def run(self) -> None:
        try:
            for source in self._sources:
                function = source.load()
                self._functions.append((function, source.kwargs, recognise(function, source)))
        except ConfigError as error:
            self._parent.send(str(error))
            return
        self._parent.send([convention for _, _, convention in self._functions])
        # The default has so few threads that `asyncio.to_thread` would queue, on the call's own time.
        self._loop.set_default_executor(ThreadPoolExecutor(256))
        # Functions are called with the loop stopped, so that a sync one may use `asyncio.run`.
        self._loop.add_reader(self._parent, self._loop.stop)
        while True:
            # When a task raises one of these, asyncio also raises it here.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
            if select.select([self._parent], [], [], 0)[0]:
                self._run_list(self._receive())

    def _run_list(self, requests: list[Request]) -> None:
        replies, deadline = [], time.monotonic() + LIST_SECONDS
        for place, request in enumerate(requests):
            # Nothing starts beside a call that waits, unless the parent has sent it for that.
            if place and (self._tasks or time.monotonic() > deadline):
                replies.append(Reply(request.id, None))
            elif reply := self._start(_Call(request, self._loop.free_time())):
                replies.append(reply)
        if replies:
            self._parent.send(replies)

    def _start(self, call: _Call) -> Reply | None:
        """None if the call waits, and so replies later."""
        function, kwargs, convention = self._functions[call.request.function]
        with self._loop.held_by(call):
            try:
                result = convention.call(function, pickle.loads(call.request.arguments), kwargs, call.logged)
                pending = inspect.isawaitable(result)
                outcome = None if pending else self._read(call, result)
            except BaseException as error:
                outcome = _raised(error)
        if outcome is not None:
            return self._reply(call, outcome)
        task = self._loop.create_task(self._supervise(call, result))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return None

    async def _supervise(self, call: _Call, result: Awaitable[Any]) -> None:
        async def outcome() -> Outcome:
            try:
                return self._read(call, await result)
            except BaseException as error:
                return _raised(error)

        context = copy_context()
        context.run(_CURRENT.set, call)
        task = self._loop.create_task(outcome(), context=context)
        while True:
            # Waking at least twice within the limit shows the parent that the loop still turns.
            await asyncio.wait([task], timeout=min(self._seconds_left(call), self._limit / 2))
            if task.done():
                reply = self._reply(call, failure("was cancelled") if task.cancelled() else task.result())
                return self._parent.send([reply._replace(seconds=None)])
            if self._seconds_left(call) <= 0:
                problem = located(over_limit(self._limit), waiting_at(result))
                self._parent.send([Reply(call.request.id, failure(problem), abandoned=True)])
                task.cancel()
                return None

    def _seconds_left(self, call: _Call) -> float:
        return float(self._limit - (self._loop.free_time() - call.started) - call.held_seconds)

    def _read(self, call: _Call, result: Any) -> Outcome:
        _, kwargs, convention = self._functions[call.request.function]
        return convention.read(result, call.request.samples, kwargs, call.logged)

    def _reply(self, call: _Call, outcome: Outcome) -> Reply:
        # The parent only looks now and then, and whether a late result counts shouldn't depend on that.
        if self._seconds_left(call) <= 0:
            outcome = failure(over_limit(self._limit))
        return Reply(call.request.id, outcome, seconds=call.held_seconds)

    def _receive(self) -> Any:
        try:
            return self._parent.receive()
        except EOFError:
            os._exit(0)


def _raised(error: BaseException) -> Score:
    if isinstance(error, UnreadableReference):
        return Score(None, error=str(error))
    return failure(f"raised an exception:\n{own_traceback(error)}")


def main(parent: Parent) -> None:
    # For the worker's whole life, since a function may import in its body.
    with standing_in(verl.MODULES):
        _Server(parent).run()
