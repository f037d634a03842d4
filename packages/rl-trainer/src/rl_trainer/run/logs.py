"""What is done with log records: secrets are masked, and a run's warnings are kept in its folder."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_trainer.run.files import json_line, read_objects, write_text

WARNINGS = "warnings.jsonl"
_MOST_WARNINGS = 1000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # transformers has these in its load report.


@contextlib.contextmanager
def redacted_logs(on_warning: Callable[[str], None] = lambda _: None) -> Iterator[None]:
    """Inside, no log record holds a secret or an escape code, whoever makes it. `on_warning` gets our warnings.

    A handler wouldn't do: it sees a record only beside the user's own, and it would silence Python's default one.
    """
    usual = logging.getLogRecordFactory()

    def make(*arguments: Any, **more: Any) -> logging.LogRecord:
        record = usual(*arguments, **more)
        # Logging reports a malformed record itself.
        with contextlib.suppress(TypeError, ValueError):
            if (message := printable(redacted(_COLOUR.sub("", said := record.getMessage())))) != said:
                record.msg, record.args = message, ()
            if record.exc_info:
                record.exc_text = printable(redacted(logging.Formatter().formatException(record.exc_info)))
            if record.levelno >= logging.WARNING and str(record.name).startswith("rl_"):
                on_warning(message)
        return record

    logging.setLogRecordFactory(make)
    try:
        yield
    finally:
        logging.setLogRecordFactory(usual)


class Warnings:
    """A run's `warnings.jsonl`. Until `begin` they are only held, since a run that is refused changes nothing."""

    def __init__(self, run: Path) -> None:
        self.step = 0
        """The last finished step."""
        self._file, self._lock = run / WARNINGS, threading.RLock()
        self._lines: list[dict[str, Any]] = []
        self._begun = False

    def begin(self, step: int) -> None:
        """Warnings about the steps that are done again go, and so does the error that ended the last try."""
        with self._lock:
            self._lines = [line for line in self._lines if line["level"] == "warning"]
            if not self._begun:
                saved = [line for line in read_objects(self._file) if step and line.get("level") == "warning"]
                kept = [line for line in saved if line.get("step", 0) <= step]
                said = {line.get("message") for line in kept}
                self._lines = kept + [line | {"step": step} for line in self._lines if line["message"] not in said]
            self.step, self._begun = step, True
            self._write()

    def add(self, message: str, level: str = "warning", **facts: int) -> None:
        with self._lock:
            is_new = all(line.get("message") != message for line in self._lines)
            if level == "error" or (is_new and len(self._lines) < _MOST_WARNINGS):
                self._lines.append({"step": self.step, "level": level, "message": redacted(message), **facts})
                if self._begun:
                    self._write()

    def _write(self) -> None:
        # The warning may be about a full disk.
        with contextlib.suppress(OSError):
            if self._lines or self._file.exists():
                write_text(self._file, "".join(map(json_line, self._lines)))
