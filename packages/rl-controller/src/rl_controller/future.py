"""Results that are not there yet, and the order of calls that wait for them."""

import concurrent.futures
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from rl_controller.executor import Reply

POLL_SECONDS = 0.1
"""How long any one wait lasts. A signal that lands on another thread runs its handler only once the wait ends."""


def wait_for[T](outcome: concurrent.futures.Future[T], check: Callable[[], None] = lambda: None) -> T:
    """The result of `outcome`. `check` may end the wait by raising."""
    while True:
        try:
            outcome.exception(POLL_SECONDS)
            break
        except TimeoutError:
            check()
    return outcome.result()


class Future:
    """The result of a call registered with `blocking=False`. As an argument of another call it stands for its value."""

    def __init__(self, wait: Callable[[], Any]) -> None:
        self._wait = cache(wait)

    def get(self) -> Any:
        """Wait for the result, or raise the call's error."""
        return self._wait()

    def done(self) -> bool:
        """Whether the call has ended, well or badly."""
        return True

    def _stand_in(self) -> Any:
        """What to send to workers in other processes in place of the value."""
        return self.get()

    def __reduce__(self) -> tuple[Any, ...]:
        return ready, (self._stand_in(),)


def ready(value: Any) -> Future:
    return Future(lambda: value)


class Sent(NamedTuple):
    """A call that has gone to its ranks."""

    reply: Reply
    join: Callable[[list[Any]], Any]
    joins_stand_ins: bool

    def value(self) -> Any:
        return self.join(self.reply.values())


class CallFuture(Future):
    """The future of a call, which may itself still be waiting to be sent."""

    def __init__(self, sent: concurrent.futures.Future[Sent], check: Callable[[], None]) -> None:
        self._sent, self._wait_until_sent = sent, partial(wait_for, sent, check)
        # Not through self: a reference cycle would hold the result until the next garbage collection.
        super().__init__(lambda: wait_for(sent, check).value())

    def done(self) -> bool:
        return self._sent.done() and (self._sent.exception() is not None or self._sent.result().reply.done())

    def _stand_in(self) -> Any:
        sent = self._wait_until_sent()
        return sent.join(sent.reply.stand_ins()) if sent.joins_stand_ins else self.get()


class Line:
    """Sends a group's calls in the order they were made, though one may have to wait for its arguments."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = threading.Event()
        self._last.set()

    def is_empty(self) -> bool:
        return self._last.is_set()

    def join(self, send: Callable[[], Sent]) -> concurrent.futures.Future[Sent]:
        """Run `send` in the background after those that joined before."""
        sent, gone = concurrent.futures.Future[Sent](), threading.Event()

        def run(ahead: threading.Event) -> None:
            ahead.wait()
            try:
                sent.set_result(send())
            except BaseException as error:
                sent.set_exception(error)
            gone.set()

        with self._lock:
            # A daemon, since a thread pool would keep a failed driver from exiting.
            threading.Thread(target=run, args=[self._last], name="rl-waiting-call", daemon=True).start()
            self._last = gone
        return sent
