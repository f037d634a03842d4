"""Lets requests through to a service, no more at a time than it has shown that it can take."""

import asyncio
import heapq
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_GROWTH_PER_ANSWER = 0.25


class Gate:
    """The oldest request goes first, so that its next try doesn't wait behind all the others' first."""

    def __init__(self, most: int) -> None:
        self.open = 0
        """Requests that are inside."""
        self._most, self._width = most, float(most)
        self._narrowed_at = self._closed_until = 0.0
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def place(self, age: int) -> AsyncIterator[None]:
        """A lower `age` is older."""
        turn: asyncio.Future[None] = asyncio.Future()
        heapq.heappush(self._waiting, (age, next(self._arrivals), turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self.open -= 1
                self._admit()

    def narrow(self, factor: float, sent: float) -> None:
        """Requests that were `sent` before the last narrowing say nothing about the present width."""
        if sent > self._narrowed_at:
            self._width, self._narrowed_at = max(min(self._width, self.open) / factor, 1.0), time.monotonic()

    def widen(self) -> None:
        self._width = min(self._width + _GROWTH_PER_ANSWER, self._most)

    def close_for(self, seconds: float) -> None:
        self._closed_until = max(self._closed_until, time.monotonic() + seconds)
        asyncio.get_running_loop().call_later(seconds + 0.002, self._admit)

    def _admit(self) -> None:
        while self._waiting and self.open < int(self._width) and time.monotonic() >= self._closed_until:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                self.open += 1
                turn.set_result(None)
