"""A replica that is a worker group: its own end, and the driver's.

Requests made in one turn of the event loop reach a replica in one call. So a step costs few calls, and a replica
batches them the same way in every run, which keeps its rounding the same. Results come back as they finish.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from rl_controller.dispatch import Execute
from rl_controller.group import WorkerGroup
from rl_controller.replicas import ReplicaDown
from rl_controller.worker import Worker, register

# How long a replica may go on with a request that was cancelled.
_POLL_SECONDS = 0.25


class ReplicaWorker(Worker):
    """There is one on each device of a replica, and rank 0 takes the requests.

    A subclass defines `serve` and `progress`. It registers as `async` methods for rank 0 those that it needs of:
    `abort()`, `check_health()`, `sleep(keep_weights)`, `wake()`, `connect(sources)` and `receive(version)`.
    """

    async def serve(self, request: Any) -> Any:
        """Raise `ReplicaDown` if the replica is at fault."""
        raise TypeError(f"{type(self).__name__} must define serve")

    def progress(self) -> int:
        """A number that changes whenever the replica computes something."""
        return 0

    @register(execute_mode=Execute.RANK_ZERO)
    async def abort(self) -> None:
        """By default, requests are short enough to wait for."""

    @register(execute_mode=Execute.RANK_ZERO)
    async def check_health(self) -> None:
        """Raises if the replica can't serve."""

    @register(execute_mode=Execute.RANK_ZERO)
    async def exchange(self, order: int, new: Sequence[Any], wanted: Sequence[int]) -> tuple[dict[int, Any], int]:
        """Starts `new`, drops what is no longer `wanted`, and waits briefly for results, by place in the order.

        A request's error is a result.
        """
        tasks = self._orders.pop(order, {})
        tasks |= {place: asyncio.create_task(self.serve(request)) for place, request in enumerate(new)}
        for place in tasks.keys() - wanted:
            tasks.pop(place).cancel()
        try:
            if tasks:
                await asyncio.wait(tasks.values(), timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            for task in tasks.values():
                task.cancel()
            raise
        if running := {place: task for place, task in tasks.items() if not task.done()}:
            self._orders[order] = running
        results = {place: task.exception() or task.result() for place, task in tasks.items() if task.done()}
        return results, self.progress()

    @cached_property
    def _orders(self) -> dict[int, dict[int, asyncio.Task[Any]]]:
        return {}


class ServedReplica:
    """The driver's end. With `timeout_seconds`, the group has processes of its own, which may die or get stuck."""

    def __init__(self, group: WorkerGroup, timeout_seconds: float | None = None) -> None:
        self.group, self._timeout = group, timeout_seconds
        self._numbers, self._progress, self._moved_at = itertools.count(), 0, 0.0
        self._unsent: list[tuple[Any, asyncio.Future[Any]]] = []
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, request: Any) -> Any:
        loop = asyncio.get_running_loop()
        if not self._unsent:
            loop.call_soon(self._send)
        self._unsent.append((request, result := loop.create_future()))
        return await result

    async def abort(self) -> None:
        await self.call("abort")

    async def check(self) -> None:
        await self.call("check_health")

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._timeout is None:
            return await getattr(self.group, method)(*arguments)
        try:
            async with asyncio.timeout(self._timeout):
                return await getattr(self.group, method)(*arguments)
        except TimeoutError:
            raise self._stuck() from None
        except RuntimeError as error:  # A WorkerError, or what a group raises once it is shut down.
            raise ReplicaDown(str(error)) from error

    def close(self) -> None:
        if self._timeout is not None:
            self.group.shutdown()

    def _send(self) -> None:
        (requests, results), self._unsent = zip(*self._unsent, strict=True), []
        if not self._tasks:
            self._moved_at = time.monotonic()
        task = asyncio.create_task(self._follow(requests, dict(enumerate(results))))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _follow(self, new: Sequence[Any], waiting: dict[int, asyncio.Future[Any]]) -> None:
        order = next(self._numbers)
        try:
            while waiting:
                waiting = {place: future for place, future in waiting.items() if not future.cancelled()}
                results, progress = await self.call("exchange", order, new, list(waiting))
                for place, result in results.items():
                    _settle(waiting.pop(place), result)
                if results or progress != self._progress:
                    self._progress, self._moved_at = progress, time.monotonic()
                elif self._timeout and time.monotonic() - self._moved_at > self._timeout:
                    raise self._stuck()
                new = []
        except Exception as error:
            for future in waiting.values():
                _settle(future, error)

    def _stuck(self) -> ReplicaDown:
        return ReplicaDown(f"It has done nothing for {self._timeout:g} s (rollout.timeout_seconds).")


def _settle(future: asyncio.Future[Any], result: Any) -> None:
    if not future.cancelled():
        future.set_exception(result) if isinstance(result, BaseException) else future.set_result(result)
