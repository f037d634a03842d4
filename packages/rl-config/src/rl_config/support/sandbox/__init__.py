"""Runs Python programs that a model wrote where they can do no harm: under bubblewrap, or on a service."""

from rl_config.checks.sandbox import check_sandbox
from rl_config.errors import ConfigError
from rl_config.sections.sandbox import SandboxConfig
from rl_config.support.sandbox.base import Result, Sandbox, SandboxError
from rl_config.support.sandbox.bubblewrap import Bubblewrap

__all__ = ["Result", "Sandbox", "SandboxError", "open_sandbox", "patience"]


def open_sandbox(config: SandboxConfig, key: str = "sandbox") -> Sandbox:
    """A sandbox that has run a trial program, or else a `ConfigError`, which names the settings by `key`."""
    check_sandbox(config, key)
    if config.url is None:
        return Bubblewrap(config, key)
    from rl_config.support.sandbox.fusion import SandboxFusion  # Its imports are slow.

    return SandboxFusion(config, key)


def patience(config: SandboxConfig, key: str, limit_seconds: float, limit_key: str) -> float:
    """The seconds that a call with this time limit may wait for the sandbox, and still report that it failed."""
    if config.timeout_seconds > limit_seconds / 2:
        raise ConfigError(
            f"{key}.timeout_seconds={config.timeout_seconds:g} must be at most half of {limit_key}={limit_seconds:g}, "
            "so that a slow program can be told from a sandbox that doesn't answer."
        )
    return 0.9 * limit_seconds
