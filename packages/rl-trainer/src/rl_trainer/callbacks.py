"""Observers of a run: its progress, its warnings, its loggers and the user's callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Callback = Callable[[int, dict[str, Any]], object]
"""Gets a step's number and its line of `metrics.jsonl`. If it returns true, the run ends there."""


class Observer:
    """Is told what a run does. A step may have any metrics, and need not have a reward."""

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        """A step's training is over."""

    def validated(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        """A validation is over. `samples` are the lines of its file."""

    def ends_run(self, step: int, line: Mapping[str, Any]) -> bool:
        """Whether the run is to end here. `line` has the step's metrics, with those of its validation."""
        return False


@dataclass(frozen=True)
class CallbackObserver(Observer):
    callback: Callback

    def ends_run(self, step: int, line: Mapping[str, Any]) -> bool:
        return bool(self.callback(step, dict(line)))
