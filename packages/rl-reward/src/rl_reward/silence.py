"""Names a reward that doesn't answer, however long its time limit is."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable

log = logging.getLogger(__name__)

SILENT_SECONDS = 45.0


class Silence:
    """One for each function or service. It gives each kind of warning once."""

    def __init__(self, name: str) -> None:
        self.answers, self.answered_at = 0, 0.0
        self._name, self._warned = name, set[str]()

    def answered(self) -> None:
        self.answers, self.answered_at = self.answers + 1, time.monotonic()

    def warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s %s", self._name, printable(redacted(problem)))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        answers = self.answers

        def look() -> None:
            if self.answers == answers and not self._warned:
                self.warn("silent", f"has answered nothing for {SILENT_SECONDS:g} s.")

        timer = asyncio.get_running_loop().call_later(SILENT_SECONDS, look)
        try:
            yield
        finally:
            timer.cancel()
