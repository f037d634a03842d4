"""Runs the user's code away from the run's event loop, which sampling blocks and training stops.

The threads are daemons, so code that hangs can't keep the process from ending.
"""

import asyncio
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from rl_config.support.code import summary


class Failure(Exception):
    """The user's code raised or hung. Its text is fit for the model; `detail` also says where."""

    def __init__(self, text: str, detail: str | None = None, *, outage: bool = False, refused: bool = False) -> None:
        super().__init__(text)
        self.detail = detail or text
        self.outage = outage
        """Whether it says nothing of the policy."""
        self.refused = refused
        """Whether a connection failed. That is an outage if the policy hasn't acted yet, and so can't be its cause."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(("rl_rollout.", "asyncio.")):
            trace = trace.tb_next
        # The errors of requests, httpx and openai don't derive from Python's own.
        refused = any(kind.__name__.endswith(("ConnectionError", "ConnectError")) for kind in type(error).__mro__)
        return cls(f"{type(error).__name__}: {error}", summary(error.with_traceback(trace)), refused=refused)


class Lane:
    """One episode's calls. They share a thread, since objects such as database connections are tied to theirs."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        """The future gets the result, or a `Failure` as its result."""

        def serve(work: queue.SimpleQueue[Any]) -> None:
            for function, future in iter(work.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except BaseException as error:  # Also sys.exit().
                        future.set_result(Failure.of(error))

        if self._work is None:
            self._work = queue.SimpleQueue()
            threading.Thread(target=serve, args=(self._work,), daemon=True).start()
        self._work.put((function, future := Future[Any]()))
        return future

    def close(self) -> None:
        """Lets the thread end once it is free. A further call gets a new one."""
        if self._work is not None:
            self._work.put(None)
            self._work = None


class Caller:
    """Calls with a time limit. Coroutines share one event loop, so that they can share clients and locks."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop: asyncio.AbstractEventLoop | None = None

    async def call(self, lane: Lane, function: Callable[[], Any]) -> Any:
        result = await self._wait(lane.submit(function), lane)
        if not inspect.isawaitable(result):
            return result
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=(self._loop,), daemon=True).start()
        return await self._wait(asyncio.run_coroutine_threadsafe(_guarded(result), self._loop), lane)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    async def _wait(self, future: Future[Any], lane: Lane) -> Any:
        waiting = asyncio.wrap_future(future)
        try:
            await asyncio.wait([waiting], timeout=self._seconds)
        finally:
            waiting.cancel()
        # Ask the thread's own future: it may have ended in time while this loop stood still.
        if not future.done():
            lane.close()
            text = f"No result within {self._seconds:g} s."
            raise Failure(text, f"{text[:-1]} (rollout.tool_timeout_seconds).")
        if isinstance(result := future.result(), Failure):
            raise result
        return result


async def _guarded(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except BaseException as error:  # sys.exit() would stop the loop.
        return Failure.of(error)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
