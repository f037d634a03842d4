"""The built-in tool `python`, which runs the model's program in a sandbox."""

import sys
import threading
import time
from collections.abc import Callable

from rl_config import SandboxConfig
from rl_config.support.host import usable_cpus
from rl_config.support.sandbox import Result, SandboxError, open_sandbox, patience
from rl_rollout.hosts.failure import Outage

_SHOWN_CHARACTERS = 4000


def python_tool(config: SandboxConfig, limit_seconds: float) -> Callable[[str], str]:
    """A tool whose calls may take `limit_seconds`. Raises `ConfigError` if there is no sandbox."""
    seconds = patience(config, "rollout.sandbox", limit_seconds, "rollout.tool_timeout_seconds")
    sandbox = open_sandbox(config, "rollout.sandbox")
    # A program's time goes by the clock, so it mustn't have to share a CPU with those of all other episodes.
    cpus = threading.Semaphore(sys.maxsize if config.url else usable_cpus())

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Each call starts afresh, with no network.

        Args:
            code: The whole program.
        """
        if not isinstance(code, str):
            raise TypeError("`code` must be the program's text.")
        deadline = time.monotonic() + seconds
        if not cpus.acquire(timeout=seconds - config.timeout_seconds):
            raise Outage("The tool `python` found no free CPU in time. Raise rollout.tool_timeout_seconds.")
        try:
            return _shown(sandbox.run(code, deadline=deadline), config)
        except SandboxError as error:
            raise Outage(f"The tool `python` couldn't run the code: {error}") from None
        finally:
            cpus.release()

    return python


def _shown(result: Result, config: SandboxConfig) -> str:
    parts = [_shortened(text.rstrip()) for text in (result.stdout, result.stderr) if text.strip()]
    if result.exceeded == "time":
        parts.append(f"The program was stopped after {config.timeout_seconds:g} s.")
    elif result.exceeded == "output":
        parts.append("The program was stopped, because it printed too much.")
    elif result.exit_code and not result.stderr.strip():
        parts.append(f"The program ended with exit code {result.exit_code}.")
    return "\n".join(parts) or "The program printed nothing."


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
