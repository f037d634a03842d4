"""Loads the tools and environments that the settings name, or that were given as objects."""

import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_config import ConfigError, RolloutConfig
from rl_config.support.code import load_module, load_object
from rl_config.support.endpoints import is_url
from rl_rollout.environments import verl
from rl_rollout.environments.libraries import require_extra
from rl_rollout.environments.python_tool import python_tool
from rl_rollout.environments.schemas import Description, describe
from rl_rollout.environments.tools import Tool, function_tool
from rl_rollout.hosts.calls import wait
from rl_rollout.hosts.failure import Failure

type Factory = Callable[[], Any]

# A server that is down at the start is more likely a mistake than an outage, and should be named soon.
_FIRST_CONTACT_SECONDS = 10.0


@dataclass(frozen=True)
class EnvironmentKind:
    """What all environments of one factory have in common."""

    tools: list[Description]
    """Its methods that the model may call."""
    steps: bool
    """Whether its `step` answers each turn that calls no tool."""
    has_get_reward: bool


def load_tools(entry: str | Callable[..., Any], what: str, config: RolloutConfig) -> list[Tool]:
    """The tools of one entry. `what` is its setting, and `config` is there for built-in tools."""
    if entry == "python":
        return [function_tool(python_tool(config.sandbox, config.tool_timeout_seconds), what)]
    if isinstance(entry, str) and (is_url(entry) or entry.endswith(".json")):
        require_extra("mcp", "mcp", f"{what}, as an MCP server,")
        from rl_rollout.environments.mcp.tools import mcp_tools

        seconds = config.tool_timeout_seconds
        return mcp_tools(entry, what, min(seconds, _FIRST_CONTACT_SECONDS), seconds)
    if isinstance(entry, str) and entry.endswith((".yaml", ".yml")):
        return verl.config_tools(Path(entry), what)
    if isinstance(entry, str) and entry.endswith(".py"):
        return _file_tools(entry, what)
    found: Any = load_object(entry, what) if isinstance(entry, str) else entry
    if inspect.isclass(found) and hasattr(found, "execute"):
        return [verl.class_tool(found, {}, None, what)]
    return verl.function_tools([found], what) or [function_tool(found, what)]


def _file_tools(file: str, what: str) -> list[Tool]:
    module = load_module(file, what)
    functions = [f for f in vars(module).values() if inspect.isfunction(inspect.unwrap(f) if callable(f) else f)]
    public = [f for f in functions if f.__module__ == module.__name__ and not f.__name__.startswith("_")]
    tools = verl.function_tools(functions, what) or [function_tool(f, what) for f in dict.fromkeys(public)]
    if not tools:
        raise ConfigError(f"{what}: {file} defines no public function. Name a class as `file.py:Class`.")
    return tools


def load_factories(
    entry: str | Factory | Mapping[str, Factory], what: str, limit_seconds: float
) -> dict[str | None, Factory]:
    """By the value of a row's `environment` column; or by None, if there is only one."""
    if isinstance(entry, str) and is_url(entry):
        require_extra("openenv", "websockets", f"{what}, as an OpenEnv server,")
        from rl_rollout.environments.openenv.session import openenv_factory

        return {None: openenv_factory(entry, what, limit_seconds)}
    found: Any = entry
    if isinstance(entry, str):
        where, _, name = entry.rpartition(":")
        found = getattr(load_module(where, what), name, None) if where else None
        if not isinstance(found, Mapping):
            found = load_object(entry, what)
    return dict(found) if isinstance(found, Mapping) else {None: found}


def inspect_environment(make: Factory, what: str, limit_seconds: float) -> EnvironmentKind:
    """Builds one environment to look at it, and closes it."""
    sample = _build(make, what, min(limit_seconds, _FIRST_CONTACT_SECONDS))
    try:
        # From the class, since looking at an instance's properties would run them.
        names = [name for name, _ in inspect.getmembers(type(sample), inspect.isfunction) if not name.startswith("_")]
        if "reset" not in names:
            raise ConfigError(f"{what}: {type(sample).__name__} has no method `reset`.")
        has_get_reward = hasattr(sample, "get_reward")
        if "step" in names and inspect.signature(sample.step).return_annotation not in (str, "str"):
            return EnvironmentKind([], True, has_get_reward)
        ours = ("reset", "get_reward", "close") if _can_close(sample) else ("reset", "get_reward")
        tools: list[Description] = [describe(getattr(sample, name), what) for name in names if name not in ours]
        return EnvironmentKind(tools, False, has_get_reward)
    finally:
        # It was never reset, which its `close` may take for granted.
        with suppress(Exception):
            close_environment(sample)


def close_environment(environment: Any) -> None:
    if _can_close(environment):
        wait(environment.close())


def _can_close(environment: Any) -> bool:
    """A `close` that needs arguments is a tool, such as `close(door)`."""
    try:
        inspect.signature(environment.close).bind()
    except (AttributeError, TypeError):
        return False
    return True


def _build(make: Factory, what: str, retry_seconds: float) -> Any:
    deadline = time.monotonic() + retry_seconds
    while True:
        try:
            return wait(make())
        except Exception as error:
            failure = Failure.of(error)
        if not failure.server:
            raise ConfigError(f"{what} can't be built without arguments. {failure.detail}")
        if time.monotonic() >= deadline:
            raise ConfigError(f"{what}: its server was {failure.server} for {retry_seconds:g} s. {failure.detail}")
        time.sleep(min(retry_seconds / 4, 0.5))
