"""Concurrent work that fails as a whole."""

import asyncio
from collections.abc import Awaitable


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
