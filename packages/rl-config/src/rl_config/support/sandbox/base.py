"""What every sandbox offers."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

MIB = 1 << 20


class SandboxError(RuntimeError):
    """The sandbox itself failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Result:
    """How a program ended, and what it printed."""

    stdout: str
    stderr: str
    exit_code: int | None
    """None if it was stopped."""
    exceeded: Literal["time", "output"] | None = None
    """The limit at which it was stopped."""


class Sandbox(Protocol):
    def run(self, code: str, stdin: str = "", *, deadline: float = math.inf) -> Result:
        """Runs `code` as a Python script, and blocks until it ends. Any thread may call it.

        Raises `SandboxError` if the sandbox fails, or hasn't taken the program by `deadline`, a `time.monotonic()`.
        """
