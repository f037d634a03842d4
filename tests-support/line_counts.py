"""Counts the Python that runs, which measures overhead without a clock.

An event is a LINE or a JUMP, on any thread. A loop on one line, such as a comprehension, makes only jumps.
"""

import contextlib
import functools
import sys
from collections import Counter


@contextlib.contextmanager
def counting_lines():
    """Gives a function that returns the number of events so far."""
    # A cache that keeps nothing counts each call as a miss, many times faster than a function in Python would.
    counter = functools.lru_cache(maxsize=0)("".format)
    with _monitoring(counter, counter):
        yield lambda: counter.cache_info().misses


@contextlib.contextmanager
def counting_by_line():
    """Gives a `Counter` of the events at each `file:line`."""
    counts = Counter()

    def on_line(code, line):
        counts[f"{code.co_filename}:{line}"] += 1

    def on_jump(code, source, _):
        on_line(code, next(line for _, end, line in code.co_lines() if source < end))

    with _monitoring(on_line, on_jump):
        yield counts


@contextlib.contextmanager
def _monitoring(on_line, on_jump):
    monitoring, events, tool = sys.monitoring, sys.monitoring.events, sys.monitoring.PROFILER_ID
    monitoring.use_tool_id(tool, "line counts")
    monitoring.register_callback(tool, events.LINE, on_line)
    monitoring.register_callback(tool, events.JUMP, on_jump)
    monitoring.set_events(tool, events.LINE | events.JUMP)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
