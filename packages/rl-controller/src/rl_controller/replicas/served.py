"""A replica that is a worker group: its own end, and the driver's.

Requests made in one turn of the event loop reach a replica in one call. So a step costs few calls, and a replica
batches them the same way in every run, which keeps its rounding the same. Results come back as they finish.
"""

import asyncio
import contextlib
import inspect
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from rl_controller.dispatch import Execute
from rl_controller.failure import WorkerError
from rl_controller.group import WorkerGroup
from rl_controller.replicas.replica_set import ReplicaDown
from rl_controller.replicas.watchdog import Watchdog
from rl_controller.transport import Source
from rl_controller.worker import Worker, register

# How long a replica may go on with a request that was cancelled.
_POLL_SECONDS = 0.25
_EXCHANGES_PER_SECOND = 250
"""For all replicas of a model together. Each costs the driver a call, so many replicas let their results gather."""
_FEW_REPLICAS = 8
_LIFE_CYCLE = ("abort", "check_health", "sleep", "wake", "connect", "receive")


@dataclass
class _Partials:
    """What a request that goes on has reported since the last exchange."""

    values: list[Any]


class _Running:
    """An order's requests on the replica. Each reports its own end, so a wait costs nothing for those that go on."""

    def __init__(self, worker: "ReplicaWorker", requests: Iterable[Any], streamed: Collection[int]) -> None:
        self.tasks: dict[int, asyncio.Task[Any]] = {}
        for place, request in enumerate(requests):
            if place in streamed:
                self.tasks[place] = asyncio.create_task(worker.stream(request, partial(self._note_partial, place)))
            else:
                self.tasks[place] = asyncio.create_task(worker.serve(request))
        self._partials: dict[int, _Partials] = {}
        self._ended: set[int] = set()
        self._has_news, self._all_ended, self._streams = asyncio.Event(), asyncio.Event(), bool(streamed)
        for place, task in self.tasks.items():
            task.add_done_callback(partial(self._note_end, place))

    def drop(self, places: Iterable[int]) -> None:
        for place in places:
            self._ended.discard(place)
            if task := self.tasks.pop(place, None):
                task.cancel()

    async def results(self, gather_seconds: float) -> dict[int, Any]:
        """What is new. Unless all have ended or one is streamed, it first lets results gather for so long."""
        if gather_seconds and not self._streams and len(self._ended) < len(self.tasks):
            await _wait(self._all_ended, gather_seconds)
        if self.tasks and not self._ended and not self._partials:
            self._has_news.clear()
            await _wait(self._has_news, _POLL_SECONDS)
        ended = {place: self.tasks.pop(place) for place in sorted(self._ended)}
        self._ended.clear()
        partials, self._partials = self._partials, {}
        return partials | {place: task.exception() or task.result() for place, task in ended.items()}

    def _note_partial(self, place: int, value: Any) -> None:
        self._partials.setdefault(place, _Partials([])).values.append(value)
        self._has_news.set()

    def _note_end(self, place: int, task: asyncio.Task[Any]) -> None:
        if place in self.tasks:
            self._ended.add(place)
            self._has_news.set()
            if len(self._ended) == len(self.tasks):
                self._all_ended.set()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class ReplicaWorker(Worker):
    """A replica's worker. There is one on each of its devices, and rank 0 takes the requests and the other calls.

    A subclass defines `serve` and `progress`, and overrides what it offers of the rest. Those need no `@register`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).keys() & _LIFE_CYCLE:
            if not inspect.iscoroutinefunction(method := vars(cls)[name]):
                raise TypeError(f"{cls.__name__}.{name} must be defined with `async def`")
            register(execute_mode=Execute.RANK_ZERO)(method)

    async def serve(self, request: Any) -> Any:
        """Raise `ReplicaDown` if the replica is at fault."""
        raise TypeError(f"{type(self).__name__} must define serve")

    async def stream(self, request: Any, report: Callable[[Any], None]) -> Any:
        """As `serve`, for a caller who gets each partial result that is given to `report`. By default there is none."""
        return await self.serve(request)

    def progress(self) -> int:
        """A number that changes whenever the replica computes something."""
        return 0

    @register(execute_mode=Execute.RANK_ZERO)
    async def abort(self) -> None:
        """Has the requests in progress return at once. By default, they are short enough to wait for."""

    @register(execute_mode=Execute.RANK_ZERO)
    async def check_health(self) -> None:
        """Raises if the replica can't serve."""

    @register(execute_mode=Execute.RANK_ZERO)
    async def sleep(self, keep_weights: bool) -> None:
        """Frees the devices. Weights that aren't kept in host memory come again through `receive`, before `wake`."""
        raise TypeError(f"{type(self).__name__} must define sleep")

    @register(execute_mode=Execute.RANK_ZERO)
    async def wake(self) -> None:
        """Takes the devices back. It may be called while awake."""
        raise TypeError(f"{type(self).__name__} must define wake")

    @register(execute_mode=Execute.RANK_ZERO)
    async def connect(self, sources: list[Source]) -> None:
        """Opens a receiver of weights on each device, from that rank's source."""
        raise TypeError(f"{type(self).__name__} must define connect")

    @register(execute_mode=Execute.RANK_ZERO)
    async def receive(self, version: int) -> None:
        """Reads one stream of all the weights, and drops all that was computed with the old ones."""
        raise TypeError(f"{type(self).__name__} must define receive")

    @register(execute_mode=Execute.RANK_ZERO)
    async def exchange(
        self,
        order: int,
        new: Sequence[Any],
        dropped: Sequence[int],
        streamed: Collection[int] = (),
        gather_seconds: float = 0,
    ) -> tuple[dict[int, Any], int]:
        """Starts `new`, cancels those at the places `dropped`, and waits briefly for results, by place in the order.

        A request's error is a result. Those at the places `streamed` may give partial results before their last.
        """
        running = self._orders.pop(order, None) or _Running(self, new, streamed)
        running.drop(dropped)
        try:
            results = await running.results(gather_seconds)
        except asyncio.CancelledError:
            running.drop(list(running.tasks))
            raise
        if running.tasks:
            self._orders[order] = running
        return results, self.progress()

    @cached_property
    def _orders(self) -> dict[int, _Running]:
        return {}


@dataclass
class _Order:
    """The requests that go to a replica in one call, as the driver follows them."""

    requests: list[Any] = field(default_factory=list)
    waiting: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    on_partial: dict[int, Callable[[Any], None]] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    """The places of cancelled requests that the replica has yet to hear of."""


class ServedReplica:
    """The driver's end. With `timeout_seconds`, the group has processes of its own, which may die or get stuck.

    Unless it is a `guest`, in the process of another role or of the driver. Then it can't be started again alone, so
    its errors are passed on as they are, and being stuck is a `WorkerError`.
    """

    def __init__(self, group: WorkerGroup, timeout_seconds: float | None = None, *, guest: bool = False) -> None:
        self.group, self._timeout, self._is_guest = group, timeout_seconds, guest
        self._gather_seconds = 0.0
        self._watchdog = None
        if guest and timeout_seconds and not group._executor.remote:
            self._watchdog = Watchdog(timeout_seconds, str(self._stuck()))
        self._numbers, self._progress, self._moved_at = itertools.count(), 0, 0.0
        self._unsent = _Order()
        # The event loop holds its tasks only weakly.
        self._tasks: set[asyncio.Task[None]] = set()

    def pace_for(self, replicas: int) -> None:
        """Makes it one of so many replicas, which share the driver's time."""
        if replicas > _FEW_REPLICAS:
            self._gather_seconds = min(replicas / _EXCHANGES_PER_SECOND, (self._timeout or math.inf) / 4)

    async def serve(self, request: Any) -> Any:
        loop, order = asyncio.get_running_loop(), self._unsent
        if not order.requests:
            loop.call_soon(self._send)
        place = len(order.requests)
        order.requests.append(request)
        result = order.waiting[place] = loop.create_future()
        try:
            return await result
        except asyncio.CancelledError:
            if order.waiting.pop(place, None):
                order.dropped.append(place)
            raise

    async def stream(self, request: Any, on_partial: Callable[[Any], None]) -> Any:
        self._unsent.on_partial[len(self._unsent.requests)] = on_partial
        return await self.serve(request)

    async def abort(self) -> None:
        await self.call("abort")

    async def check(self) -> None:
        await self.call("check_health")

    async def sleep(self, keep_weights: bool) -> None:
        await self.call("sleep", keep_weights)

    async def wake(self) -> None:
        await self.call("wake")

    async def connect(self, sources: list[Source]) -> None:
        await self.call("connect", sources)

    async def receive(self, version: int) -> None:
        await self.call("receive", version)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Any registered `async` method of the worker."""
        if self._watchdog:
            self._watchdog.guard()
        if self._timeout is None or self._watchdog:
            return await getattr(self.group, method)(*arguments)
        try:
            async with asyncio.timeout(self._timeout):
                return await getattr(self.group, method)(*arguments)
        except TimeoutError:
            raise self._stuck() from None
        except RuntimeError as error:  # A WorkerError, or what a group raises once it is shut down.
            if self._is_guest:
                raise
            raise ReplicaDown(str(error)) from error

    def close(self) -> None:
        if self._timeout is not None and not self._is_guest:
            self.group.shutdown()

    def _send(self) -> None:
        order, self._unsent = self._unsent, _Order()
        if not self._tasks:
            self._moved_at = time.monotonic()
        task = asyncio.create_task(self._follow(order))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _follow(self, order: _Order) -> None:
        number, new = next(self._numbers), order.requests
        streamed = set(order.on_partial)
        try:
            while order.waiting or order.dropped:
                dropped, order.dropped = order.dropped, []
                results, progress = await self.call("exchange", number, new, dropped, streamed, self._gather_seconds)
                for place, result in results.items():
                    if isinstance(result, _Partials):
                        if place in order.waiting:
                            for value in result.values:
                                order.on_partial[place](value)
                    elif future := order.waiting.pop(place, None):
                        _settle(future, result)
                if results or progress != self._progress:
                    self._progress, self._moved_at = progress, time.monotonic()
                elif self._timeout and time.monotonic() - self._moved_at > self._timeout:
                    raise self._stuck()
                new, streamed = [], set()
        except Exception as error:
            for future in order.waiting.values():
                _settle(future, error)

    def _stuck(self) -> ReplicaDown | WorkerError:
        idle = f"has done nothing for {self._timeout:g} s (rollout.timeout_seconds)."
        return WorkerError(f"The sampler {idle}") if self._is_guest else ReplicaDown(f"It {idle}")


def _settle(future: asyncio.Future[Any], result: Any) -> None:
    if future.cancelled():
        return
    if isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)
