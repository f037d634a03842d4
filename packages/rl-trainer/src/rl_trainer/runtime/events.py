"""The event loop on which a run samples and scores."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine
from typing import Any

from rl_config.support.event_loop import LoopThread

_POLL_SECONDS = 0.2


class Events:
    """An event loop that always turns: on the driver's thread while that waits, and on a helper thread otherwise.

    So waiting overlaps with training, and yet a sampler in this process computes on the thread that trains, with the
    same thread pool, heap and stack.
    """

    def __init__(self) -> None:
        self._helper = LoopThread("rl-events")
        self._loop = self._helper.loop
        self._loop.set_exception_handler(_unless_interrupted)

    def wait[T](
        self, work: Coroutine[Any, Any, T], check: Callable[[], None], chore: Callable[[], Any] | None = None
    ) -> T:
        """The result of `work`. `check` may end the wait by raising.

        `chore` is asked for a function, which then runs here, and may block or wait in its turn.
        """
        turning = self._take_loop()
        try:
            result = self._helper.submit(work)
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
                            self._helper.resume()
                            job()
                            self._take_loop()
            finally:
                result.cancel()
            return result.result()
        finally:
            self._helper.resume()

    def close(self) -> None:
        self._helper.close()

    def _take_loop(self) -> bool:
        """False on a thread that has a running loop already, as in a notebook."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            self._helper.pause()
            return True
        return False


def _unless_interrupted(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A Ctrl-C that lands in a task has reached the caller too."""
    if not isinstance(context.get("exception"), KeyboardInterrupt):
        loop.default_exception_handler(context)
