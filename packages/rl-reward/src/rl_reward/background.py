"""An event loop on a thread of its own, because the caller's is blocked whenever the model computes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

_CLOSED = "The reward loop is closed."


class Background:
    """It turns until `close` cancels `main`, or `main` ends. Work that is unfinished then raises RuntimeError."""

    def __init__(self, name: str, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop, self._lock, self._closed = asyncio.new_event_loop(), threading.RLock(), False
        self._main, self._unfinished = self._loop.create_task(main()), set[Future[Any]]()
        self._thread = threading.Thread(target=self._turn, name=name, daemon=True)
        self._thread.start()

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._closed:
                work.close()
                raise RuntimeError(_CLOSED)
            self._unfinished.add(future := asyncio.run_coroutine_threadsafe(work, self._loop))
        future.add_done_callback(self._unfinished.discard)
        return future

    async def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if self._closed and (task := asyncio.current_task()) and not task.cancelling():
                raise RuntimeError(_CLOSED) from None
            raise

    def close(self) -> None:
        with self._lock, suppress(RuntimeError):
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._main.cancel)
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _turn(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner, suppress(asyncio.CancelledError):
            try:
                runner.get_loop().run_until_complete(self._main)
            finally:
                with self._lock:
                    self._closed = True
                for future in self._unfinished.copy():
                    future.cancel()
