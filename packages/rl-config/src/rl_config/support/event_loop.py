"""An event loop on a thread of its own, for work that must go on while the caller's thread computes."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

# How long a task may take to end once it is cancelled.
_CANCEL_SECONDS = 5.0


class LoopThread:
    """An event loop that turns on a daemon thread until it is closed.

    `main` runs for the loop's whole life: closing cancels it and waits for it, and only then cancels the other tasks.
    If it ends by itself, the loop closes.
    """

    def __init__(self, name: str, main: Callable[[], Coroutine[Any, Any, object]] | None = None) -> None:
        self.loop = asyncio.new_event_loop()
        self._name = name
        self._lock = threading.RLock()
        self._closed = False
        self._paused = True
        self._unfinished: set[Future[Any]] = set()
        self._main = self.loop.create_task(main() if main else asyncio.Event().wait())
        self._main.add_done_callback(lambda _: self.loop.stop())
        self.resume()

    @property
    def thread_id(self) -> int | None:
        return self._thread.ident

    def submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts `work` from any thread."""
        with self._lock:
            if self._closed:
                work.close()
                raise self._closed_error()
            future = asyncio.run_coroutine_threadsafe(work, self.loop)
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    async def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work` from another event loop. It raises RuntimeError if this one is closed first."""
        try:
            return await asyncio.wrap_future(self.submit(work))
        except asyncio.CancelledError:
            if self._closed and (task := asyncio.current_task()) and not task.cancelling():
                raise self._closed_error() from None
            raise

    def pause(self) -> None:
        """Ends the thread, so that the caller can turn `loop` itself until `resume`."""
        if not self._paused:
            self._paused = True
            self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._thread: threading.Thread = threading.Thread(target=self._turn, name=self._name, daemon=True)
            self._thread.start()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.loop.call_soon_threadsafe(self._main.cancel)
                self.resume()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _turn(self) -> None:
        # A stop that was left behind by whoever turned the loop during a pause isn't meant for this thread.
        while not self._paused and not self._main.done():
            # When a task raises one of these, asyncio also raises it here.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
        if not self._main.done():
            return
        with self._lock:
            self._closed = True
        ending = self.loop.create_task(self._end_tasks())
        ending.add_done_callback(lambda _: self.loop.stop())
        while not ending.done():
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
        for future in self._unfinished.copy():
            future.cancel()
        self.loop.close()
        if not self._main.cancelled():
            self._main.result()

    async def _end_tasks(self) -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_CANCEL_SECONDS)
        await self.loop.shutdown_asyncgens()

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"The event loop `{self._name}` is closed.")
