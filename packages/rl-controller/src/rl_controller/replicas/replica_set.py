"""Equal replicas behind a router, of which any may die and be started again."""

import asyncio
import contextlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


class ReplicaDown(RuntimeError):
    """A replica has died or is stuck. Any other error of a request says nothing about the replica."""


class Replica(Protocol):
    """The driver's handle on one replica. Each coroutine may raise `ReplicaDown`."""

    async def serve(self, request: Any) -> Any:
        """Called many times at once. Cancelling it drops the request."""

    async def abort(self) -> None:
        """Has the requests in progress return at once, with what they have so far."""

    async def check(self) -> None:
        """Raises if it can't serve."""

    async def sleep(self, keep_weights: bool) -> None:
        """Frees its devices for another role. Weights that aren't kept in host memory must be sent again."""

    async def wake(self) -> None:
        """Takes its devices back."""

    def close(self) -> None:
        """Ends what this handle started."""


@runtime_checkable
class StreamingReplica(Protocol):
    async def stream(self, request: Any, on_partial: Callable[[Any], None]) -> Any:
        """As `serve`, and meanwhile passes on the partial results that the replica reports."""


@runtime_checkable
class PacedReplica(Protocol):
    def pace_for(self, replicas: int) -> None:
        """Tells it how many replicas its set has."""


@dataclass(slots=True)
class _Home:
    """Where the requests with one key go, and how many requests and episodes hold it."""

    key: Hashable
    index: int | None = None
    users: int = 0


class Router:
    """Requests with one key share a replica while any of them is in progress. Others go to the least loaded."""

    def __init__(self) -> None:
        self._loads: dict[int, int] = defaultdict(int)
        self._homes: dict[Hashable, _Home] = {}
        self._among: Collection[int] = ()
        # A heap of (load, index). The entries of those in `_changed` are out of date, and so may others be.
        self._lightest: list[tuple[int, int]] = []
        self._changed: set[int] = set()

    def route(self, key: Hashable, among: Collection[int]) -> "_Route":
        """Gives the replica for a request, which counts as its load until the block ends. Don't change `among`."""
        home = self._enter(key)
        if home.index is None or home.index not in among:
            home.index = self._least_loaded(among)
        self._loads[home.index] += 1
        self._changed.add(home.index)
        return _Route(self, home, home.index)

    @contextlib.contextmanager
    def staying(self, key: Hashable) -> Iterator[None]:
        """The key keeps its replica inside, also between requests."""
        home = self._enter(key)
        try:
            yield
        finally:
            self._leave(home)

    def _enter(self, key: Hashable) -> _Home:
        home = self._homes.get(key) or self._homes.setdefault(key, _Home(key))
        home.users += 1
        return home

    def _leave(self, home: _Home) -> None:
        home.users -= 1
        if not home.users:
            del self._homes[home.key]

    def _least_loaded(self, among: Collection[int]) -> int:
        """The first of them, if several are."""
        loads = self._loads
        if among is not self._among or len(self._lightest) > 4 * len(among):
            self._among, self._lightest = among, sorted((loads[index], index) for index in among)
        else:
            for index in self._changed:
                if index in among:
                    heapq.heappush(self._lightest, (loads[index], index))
        self._changed.clear()
        while self._lightest[0][0] != loads[self._lightest[0][1]]:
            heapq.heappop(self._lightest)
        return self._lightest[0][1]


@dataclass(slots=True)
class _Route:
    """A request's stay on a replica. A context manager from a generator would cost more than the routing."""

    router: Router
    home: _Home
    index: int

    def __enter__(self) -> int:
        return self.index

    def __exit__(self, *exception: object) -> None:
        self.router._loads[self.index] -= 1
        self.router._changed.add(self.index)
        self.router._leave(self.home)


class ReplicaSet[R: Replica]:
    """Equal replicas. A request whose replica goes down is sent again.

    The owner watches `down`, and calls `restart` and `rejoin`. Without `start` nobody will, so a request fails once
    all replicas are down.
    """

    def __init__(
        self, name: str, replicas: Sequence[R], start: Callable[[int], R] | None = None, max_restarts: int = 0
    ) -> None:
        self.name, self.replicas, self.router = name, list(replicas), Router()
        for replica in self.replicas:
            self._introduce(replica)
        self.down: dict[int, ReplicaDown] = {}
        self.restarts: Counter[int] = Counter()
        """Clear it once the replicas have proved themselves."""
        self._start, self._max_restarts = start, max_restarts
        self._paused = False
        self._open, self._in_progress = asyncio.Event(), 0
        self._idle: asyncio.Future[None] | None = None
        self._update()

    async def serve(self, key: Hashable, request: Any, on_partial: Callable[[Any], None] | None = None) -> Any:
        """`on_partial` gets the replica's partial results, if any. They start over if the request is sent again."""
        while True:
            while not self._open.is_set():
                await self._open.wait()
            if not self._up:
                error = next(reversed(self.down.values()))
                raise ReplicaDown(f"Every replica of {self.name} is down. {error}") from error
            with self.router.route(key, self._up) as index:
                replica = self.replicas[index]
                self._in_progress += 1
                try:
                    if on_partial and isinstance(replica, StreamingReplica):
                        return await replica.stream(request, on_partial)
                    return await replica.serve(request)
                except ReplicaDown as error:
                    self._note_down(index, replica, error)
                finally:
                    self._in_progress -= 1
                    if self._idle and not self._in_progress:
                        self._idle.set_result(None)
                        self._idle = None

    async def pause(self) -> None:
        """Holds new requests back, and aborts those in progress."""
        self._paused = True
        self._update()
        while self._in_progress:
            # Again and again, since a request may have been on its way.
            await self.each(lambda replica: replica.abort())
            if self._in_progress:
                self._idle = self._idle or asyncio.get_running_loop().create_future()
                await asyncio.wait([self._idle], timeout=0.5)

    def resume(self) -> None:
        self._paused = False
        self._update()

    async def each(self, call: Callable[[R], Awaitable[object]], among: Sequence[int] | None = None) -> None:
        """Awaits a call on each replica that is up. Those that don't survive it are in `down` afterwards."""

        async def one(index: int) -> None:
            replica = self.replicas[index]
            try:
                await call(replica)
            except ReplicaDown as error:
                self._note_down(index, replica, error)

        await asyncio.gather(*map(one, sorted(self._up if among is None else self._up.intersection(among))))

    def restart(self, index: int) -> None:
        """Starts a replica in the place of one that is down. It gets no requests before `rejoin`."""
        while True:
            self.replicas[index].close()
            if self._start is None or self.restarts[index] >= self._max_restarts:
                raise ReplicaDown(
                    f"Replica {index} of {self.name} is down, after {self.restarts[index]} restarts "
                    f"(rollout.max_restarts). {self.down[index]}"
                ) from self.down[index]
            self.restarts[index] += 1
            try:
                self.replicas[index] = self._start(index)
                self._introduce(self.replicas[index])
                return
            except ReplicaDown as error:
                self.down[index] = error

    async def rejoin(self, restarted: Sequence[int]) -> None:
        for index in restarted:
            del self.down[index]
        self._update()

    def give_up(self, error: ReplicaDown) -> None:
        """Counts all replicas as down, and ends a pause."""
        self.down = dict.fromkeys(range(len(self.replicas)), error)
        self.resume()

    def close(self) -> None:
        for replica in self.replicas:
            replica.close()

    def _introduce(self, replica: R) -> None:
        if isinstance(replica, PacedReplica):
            replica.pace_for(len(self.replicas))

    def _update(self) -> None:
        self._up = frozenset(range(len(self.replicas))).difference(self.down)
        awaits_restart = not self._up and self._start is not None
        if self._paused or awaits_restart:
            self._open.clear()
        else:
            self._open.set()

    def _note_down(self, index: int, replica: R, error: ReplicaDown) -> None:
        if self.replicas[index] is replica and index not in self.down:
            self.down[index] = error
            self._update()
