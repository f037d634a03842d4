"""Sampling on replicas in other processes: the driver's end, and each replica's.

Requests made in one turn of the event loop reach a replica in one call. So a step costs few calls, and a replica
batches them the same way in every run, which keeps its rounding the same. Results come back as they finish.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence

from rl_controller.replicas import Router
from rl_rollout.base import Generation, Request, Sampler

Results = dict[int, Generation | BaseException]
Exchange = Callable[[int, Sequence[Request], Sequence[int]], Awaitable[Results]]
"""Calls `ReplicaEnd.exchange` on one replica."""

# How long a replica may go on with a request that was cancelled.
_POLL_SECONDS = 0.25


class ReplicaEnd:
    """A replica's end: takes orders for its sampler, and hands out what is ready."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._orders: dict[int, dict[int, asyncio.Task[Generation]]] = {}

    async def exchange(self, order: int, new: Sequence[Request], wanted: Sequence[int]) -> Results:
        """Starts `new`, aborts what is no longer `wanted`, and waits briefly for results, by place in the order.

        A request's error is a result, since it says nothing about the replica.
        """
        tasks = self._orders.pop(order, {})
        tasks |= {place: asyncio.create_task(self._sampler.generate(request)) for place, request in enumerate(new)}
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
        return {place: task.exception() or task.result() for place, task in tasks.items() if task.done()}


class RoutedSampler:
    """The driver's end. Samples of one prompt go to one replica, which computes the prompt once."""

    def __init__(self, replicas: Sequence[Exchange]) -> None:
        self._router = Router([_Connection(exchange) for exchange in replicas])

    async def generate(self, request: Request) -> Generation:
        with self._router.route(tuple(request.prompt_ids)) as replica:
            return await replica.order(request)


class _Connection:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._numbers = exchange, itertools.count()
        self._unsent: list[tuple[Request, asyncio.Future[Generation]]] = []
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    def order(self, request: Request) -> asyncio.Future[Generation]:
        loop = asyncio.get_running_loop()
        if not self._unsent:
            loop.call_soon(self._send)
        self._unsent.append((request, result := loop.create_future()))
        return result

    def _send(self) -> None:
        (requests, results), self._unsent = zip(*self._unsent, strict=True), []
        task = asyncio.create_task(self._serve(requests, dict(enumerate(results))))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, new: Sequence[Request], waiting: dict[int, asyncio.Future[Generation]]) -> None:
        order = next(self._numbers)
        try:
            while waiting:
                waiting = {place: future for place, future in waiting.items() if not future.cancelled()}
                for place, result in (await self._exchange(order, new, list(waiting))).items():
                    _settle(waiting.pop(place), result)
                new = []
        except Exception as error:
            for future in waiting.values():
                _settle(future, error)


def _settle(future: asyncio.Future[Generation], result: Generation | BaseException) -> None:
    if future.cancelled():
        return
    if isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)
