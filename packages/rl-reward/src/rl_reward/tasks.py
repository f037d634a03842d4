"""Concurrent work that fails as a whole."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any


async def together[T](*work: Awaitable[T]) -> list[T]:
    """Like `gather`, but nothing is left running. Unlike a task group, it raises the first error as it is."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


class Crew:
    """As `together`, for tasks that give no result and may start further ones."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        if self._ended.done():
            work.close()
            return
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._note_end)

    async def wait(self) -> None:
        """Returns when all tasks have ended."""
        try:
            if self._tasks:
                await self._ended
        except BaseException:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            raise

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task.cancelled():
            self._ended.cancel()
        elif (error := task.exception()) and not self._ended.done():
            self._ended.set_exception(error)
        elif not self._tasks and not self._ended.done():
            self._ended.set_result(None)
