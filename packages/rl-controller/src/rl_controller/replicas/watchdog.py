"""The last resort against a replica that is stuck in the driver's own process."""

import asyncio
import contextlib
import contextvars
import faulthandler
import logging
import os
import threading
import time

log = logging.getLogger(__name__)

_guarded_by = contextvars.ContextVar["Watchdog"]("guarded_by")


class Watchdog:
    """Ends the process when a guarded task holds the event loop for `seconds`.

    Nothing else can end such a wait: the loop runs no timer meanwhile, and native code takes no signal. Other tasks,
    such as a tool of the user's that stands in a debugger, may hold the loop for as long as they like.
    """

    def __init__(self, seconds: float, message: str) -> None:
        self._seconds, self._message = seconds, message
        self._turns = 0
        self._thread: threading.Thread | None = None

    def guard(self) -> None:
        """Guards the running task and those that it starts. Call it whenever the task has a turn."""
        _guarded_by.set(self)
        self._turns += 1
        if not (self._thread and self._thread.is_alive()):
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(target=self._watch, args=[loop], name="rl-watchdog", daemon=True)
            self._thread.start()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        # It counts its own ticks, since the clock goes on while the process is suspended.
        turns, held, tick = self._turns, 0.0, min(self._seconds / 10, 5)
        while held < self._seconds:
            time.sleep(tick)
            if loop.is_closed():
                return
            task = asyncio.current_task(loop)
            is_held = task is not None and task.get_context().get(_guarded_by) is self
            held = held + tick if is_held and turns == self._turns else 0
            turns = self._turns
        log.error("%s It runs in this process, which therefore ends. This is where it stands:", self._message)
        with contextlib.suppress(Exception):
            faulthandler.dump_traceback(2)
        os._exit(1)
