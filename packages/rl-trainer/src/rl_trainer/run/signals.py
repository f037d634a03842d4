"""Turns a signal into a stop at a moment when the run can be saved."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from rl_trainer.errors import Interrupted

# A launcher such as `uv run` passes on a signal that its whole process group has had already.
_ECHO_SECONDS = 0.25


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Interrupted` once a signal has come. A second signal acts as it usually does."""
    received: list[int] = []
    # Only the main thread may set handlers. A signal that is ignored, as under nohup, stays ignored.
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if on_main else ()
    usual = {n: handler for n in numbers if (handler := signal.getsignal(n)) not in (signal.SIG_IGN, None)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        # A closing terminal hangs up more than once.
        if number != signal.SIGHUP:
            signal.signal(number, lambda *_: None)
            time.sleep(_ECHO_SECONDS)
            restore()
        # The interrupted code may hold the lock of sys.stderr, and the signal may have ended whoever reads it.
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping, and saving first. Ask again to stop at once.\n")

    def check() -> None:
        if received:
            raise Interrupted(received[0])

    for number in usual:
        signal.signal(number, defer)
    try:
        yield check
    finally:
        restore()
