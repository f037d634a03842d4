"""The event loop on which a run samples and scores."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any

_POLL_SECONDS = 0.2


class Events:
    """It always turns: on the driver's thread while that waits for it, and on a helper thread while that trains.

    So waiting overlaps with training, and yet a sampler in this process computes on the thread that trains, with the
    same thread pool, heap and stack.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_unless_interrupted)
        self._thread: threading.Thread | None = None
        self._given = False
        self._give()

    def wait[T](
        self, work: Coroutine[Any, Any, T], check: Callable[[], None], chore: Callable[[], Any] | None = None
    ) -> T:
        """The result of `work`. `check` may end the wait by raising.

        `chore` is asked for a function, which then runs here, and may block or wait in its turn.
        """
        turning = self._take()
        try:
            result = asyncio.run_coroutine_threadsafe(work, self._loop)
            result.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
            try:
                while not result.done():
                    if turning:
                        poll = self._loop.call_later(_POLL_SECONDS, self._loop.stop)
                        self._loop.run_forever()
                        poll.cancel()
                    else:
                        concurrent.futures.wait([result], _POLL_SECONDS)
                    if not result.done():
                        check()
                        if chore and (job := chore()):
                            self._give()
                            job()
                            self._take()
            finally:
                result.cancel()
            return result.result()
        finally:
            self._give()

    def close(self) -> None:
        async def end() -> None:
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=5)
            await self._loop.shutdown_asyncgens()

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._stop()
        self._loop.close()

    def _take(self) -> bool:
        """False on a thread that has a running loop already, as in a notebook."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._stop()
            return True
        return False

    def _stop(self) -> None:
        if self._thread:
            self._given = False
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._thread = None

    def _give(self) -> None:
        if not self._thread:
            self._given = True
            self._thread = threading.Thread(target=self._turn_while_given, name="rl-events", daemon=True)
            self._thread.start()

    def _turn_while_given(self) -> None:
        """A wait that ended by raising leaves a stop behind, which isn't meant for this thread."""
        while self._given:
            self._loop.run_forever()


def _unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A Ctrl-C that lands in a task has reached the caller too."""
    if not isinstance(context.get("exception"), KeyboardInterrupt):
        loop.default_exception_handler(context)
