"""Equal replicas behind a router, of which any may die and be started again."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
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


class Router:
    """Requests with one key share a replica while any of them is in progress. Others go to the least loaded."""

    def __init__(self) -> None:
        self._loads: Counter[int] = Counter()
        self._homes: dict[Hashable, int] = {}
        self._users: Counter[Hashable] = Counter()

    @contextlib.contextmanager
    def route(self, key: Hashable, among: Sequence[int]) -> Iterator[int]:
        """The replica for a request, which counts as its load until the block ends."""
        with self.staying(key):
            if self._homes.get(key) not in among:
                self._homes[key] = min(among, key=self._loads.__getitem__)
            index = self._homes[key]
            self._loads[index] += 1
            try:
                yield index
            finally:
                self._loads[index] -= 1

    @contextlib.contextmanager
    def staying(self, key: Hashable) -> Iterator[None]:
        """The key keeps its replica inside, also between requests."""
        self._users[key] += 1
        try:
            yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._homes.pop(key, None)


class ReplicaSet[R: Replica]:
    """Equal replicas. A request whose replica goes down is sent again.

    The owner watches `down`, and calls `restart` and `rejoin`. Without `start` nobody will, so a request fails once
    all replicas are down.
    """

    def __init__(
        self, name: str, replicas: Sequence[R], start: Callable[[int], R] | None = None, max_restarts: int = 0
    ) -> None:
        self.name, self.replicas, self.router = name, list(replicas), Router()
        self.down: dict[int, ReplicaDown] = {}
        self.restarts: Counter[int] = Counter()
        """Clear it once the replicas have proved themselves."""
        self._start, self._max_restarts = start, max_restarts
        self._paused = False
        self._open, self._busy = asyncio.Event(), set[asyncio.Future[None]]()
        self._update()

    async def serve(self, key: Hashable, request: Any, on_partial: Callable[[Any], None] | None = None) -> Any:
        """`on_partial` gets the replica's partial results, if any. They start over if the request is sent again."""
        while True:
            while not self._open.is_set():
                await self._open.wait()
            if not self._up():
                error = next(reversed(self.down.values()))
                raise ReplicaDown(f"Every replica of {self.name} is down. {error}") from error
            self._busy.add(ended := asyncio.get_running_loop().create_future())
            try:
                with self.router.route(key, self._up()) as index, self._watching(index):
                    replica = self.replicas[index]
                    if on_partial and isinstance(replica, StreamingReplica):
                        return await replica.stream(request, on_partial)
                    return await replica.serve(request)
            finally:
                self._busy.discard(ended)
                ended.set_result(None)

    async def pause(self) -> None:
        """Holds new requests back, and aborts those in progress."""
        self._paused = True
        self._update()
        while self._busy:
            # Again and again, since a request may have been on its way.
            await self.each(lambda replica: replica.abort())
            if self._busy:
                await asyncio.wait(self._busy, timeout=0.5)

    def resume(self) -> None:
        self._paused = False
        self._update()

    async def each(self, call: Callable[[R], Awaitable[object]], among: Sequence[int] | None = None) -> None:
        """Awaits a call on each replica that is up. Those that don't survive it are in `down` afterwards."""

        async def one(index: int) -> None:
            with self._watching(index):
                await call(self.replicas[index])

        await asyncio.gather(*(one(index) for index in self._up() if among is None or index in among))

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

    def _up(self) -> list[int]:
        return [index for index in range(len(self.replicas)) if index not in self.down]

    def _update(self) -> None:
        awaits_restart = not self._up() and self._start is not None
        if self._paused or awaits_restart:
            self._open.clear()
        else:
            self._open.set()

    @contextlib.contextmanager
    def _watching(self, index: int) -> Iterator[None]:
        replica = self.replicas[index]
        try:
            yield
        except ReplicaDown as error:
            if self.replicas[index] is replica:
                self.down.setdefault(index, error)
                self._update()
