"""Lets a run finish its step and save before a signal stops it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains the first SIGINT or SIGTERM. A second one acts as it usually does."""
    received: list[int] = []
    # Only the main thread may set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore()
        # The interrupted code may hold the lock of sys.stderr.
        os.write(2, b"\nStopping after this step. Ask again to stop at once.\n")

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
