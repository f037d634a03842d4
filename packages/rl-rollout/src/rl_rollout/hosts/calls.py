"""A call of the user's code inside a host: how it awaits, and how it is stopped."""

import asyncio
import ctypes
import functools
import inspect
import signal
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from rl_config.support.event_loop import LoopThread
from rl_rollout.hosts import children
from rl_rollout.hosts.protocol import INTERRUPT


class Interrupted(BaseException):
    """Raised inside a call to end it. As with Ctrl-C, `except Exception` lets it through."""


class RunningCall:
    def __init__(self, number: int, processes: children.Children, *, exclusive: bool) -> None:
        self.id = number
        self.exclusive = exclusive
        self.done = threading.Event()
        self.thread: int | None = None
        """The thread that is in the user's code, if one is."""
        self.task: asyncio.Task[Any] | None = None
        self.on_shared_loop = False
        self.stopped = False
        self.needs_main_thread = False
        self._interrupted = False
        self._lock = threading.Lock()
        self._children = processes
        self._processes: weakref.WeakSet[children.Process] = weakref.WeakSet()

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function` on this thread. `Interrupted` can only be raised in here."""
        CURRENT.set(self)
        try:
            self.thread = threading.get_ident()
            if self.stopped:
                raise Interrupted
            return function()
        finally:
            try:
                self._leave()
            except Interrupted:  # It came just now, and comes only once.
                self._leave()

    def stop(self) -> None:
        """Cancels the call if it is awaiting, and else interrupts it. Kills the processes that it started."""
        self.stopped = True
        if task := self.task:
            with suppress(RuntimeError):  # An agent's event loop may have just closed.
                task.get_loop().call_soon_threadsafe(task.cancel)
        elif not self.on_shared_loop:
            self.interrupt()
        children.kill(self._processes)

    def interrupt(self) -> None:
        """A signal also ends a sleep or a wait, but reaches only the main thread. Others must return to Python."""
        with self._lock:
            if self.thread is None or self._interrupted:
                return
            if self.exclusive:
                signal.pthread_kill(self.thread, INTERRUPT)
            else:
                self._interrupted = True
                _raise_in(self.thread, Interrupted)

    def on_signal(self) -> None:
        if self.thread is not None and not self._interrupted:
            self._interrupted = self.stopped = True
            raise Interrupted

    def adopt(self, process: children.Process) -> children.Children:
        self._processes.add(process)
        return self._children

    def _leave(self) -> None:
        with self._lock:
            self.thread = None
            if self._interrupted and not self.exclusive:
                _raise_in(threading.get_ident(), None)
        if self.exclusive:
            # An alarm that was left set would go off in our code, or in another episode's.
            signal.setitimer(signal.ITIMER_REAL, 0)
        CURRENT.set(None)


CURRENT: ContextVar[RunningCall | None] = ContextVar("call", default=None)
_starting_loop = threading.Lock()


def wait(result: Any, *, private_loop: bool = False) -> Any:
    """What the user's code returned, awaited if need be.

    Coroutines of all sessions share one event loop, so that they can share clients and locks. With `private_loop` the
    coroutine gets a new one on this thread, which it may block.
    """
    if not inspect.isawaitable(result):
        return result
    call = CURRENT.get()
    assert call is not None
    work = _outcome(call, result)
    if private_loop:
        value, error = asyncio.run(work)
    elif call.exclusive:
        value, error = _main_loop().run_until_complete(work)
    else:
        call.on_shared_loop = True
        value, error = shared_loop().submit(work).result()
        call.on_shared_loop = False
    if error:
        raise error
    return value


def shared_loop() -> LoopThread:
    with _starting_loop:
        return _shared_loop()


@functools.cache
def _shared_loop() -> LoopThread:
    return LoopThread("rl-tools")


@functools.cache
def _main_loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


async def _outcome(call: RunningCall, work: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        call.task = task = asyncio.current_task()
        if task and call.stopped:
            task.cancel()
        return await work, None
    except BaseException as error:  # sys.exit() would stop the loop, and a cancelled task loses its traceback.
        return None, error
    finally:
        call.task = None


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """None takes back an exception that the thread hasn't met yet."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), kind and ctypes.py_object(kind))
