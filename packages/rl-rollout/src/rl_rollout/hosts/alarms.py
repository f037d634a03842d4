"""Notices code that sets an alarm. Only a main thread can, and a process has one alarm, so it can't share a host."""

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any

from rl_rollout.hosts.calls import CURRENT, Interrupted

_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)


def notice_alarms() -> None:
    """From now on a call that sets one is interrupted, and marked, since its code may swallow any exception."""
    for name in ("signal", "alarm", "setitimer"):
        setattr(signal, name, _noticing(getattr(signal, name)))


def _noticing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noticing(*arguments: Any, **keywords: Any) -> Any:
        is_timer = function.__name__ != "signal" or (arguments and arguments[0] in _TIMER_SIGNALS)
        if is_timer and (call := CURRENT.get()) and threading.current_thread() is not threading.main_thread():
            call.needs_main_thread = True
            raise Interrupted
        return function(*arguments, **keywords)

    return noticing
