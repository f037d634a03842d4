"""What a program gives to `train` or `evaluate` as objects, beside its config."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rl_config import Config, ConfigError, RolloutConfig, has_sampler, with_values
from rl_config.support.pickling import unwrap_partial

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]
Reward = Callable[..., Any] | tuple[Callable[..., Any], float]
Tool = Callable[..., Any]
Environment = Callable[[], Any] | Mapping[str, Callable[[], Any]]
Agent = Callable[[dict[str, Any], str], Any]

# Stands in a setting where `file.py` would, as in `<object>:Game`.
_OBJECT = "<object>:"


@dataclass(frozen=True, kw_only=True)
class Given:
    train_rows: Rows | None = None
    val_rows: Rows | None = None
    rewards: Sequence[Reward] = ()
    tools: Sequence[Tool] = ()
    environment: Environment | None = None
    agent: Agent | None = None
    loop: Callable[[Any], object] | None = None
    callbacks: Sequence[Callable[[int, dict[str, Any]], object]] = ()

    def __post_init__(self) -> None:
        if self.loop is not None:
            _check_function(self.loop, "loop", ["session"])
        for callback in self.callbacks:
            _check_function(callback, "callbacks", ["step", "metrics"])


def with_objects(config: Config, given: Given) -> Config:
    """A copy whose settings name the given tools, environment and agent.

    So whatever reads the settings knows of them, also later from the run folder, as `rl export` does.
    """
    if isinstance(given.tools, str) or not isinstance(given.tools, Sequence):
        raise ConfigError(f"tools must be a list of functions, not {given.tools!r:.80}.")
    values: dict[str, Any] = {}
    if given.tools:
        named = [entry for entry in config.rollout.tools if not entry.startswith(_OBJECT)]
        values["rollout.tools"] = named + [_reference(tool, "tools") for tool in given.tools]
    for key in ("environment", "agent"):
        if (thing := getattr(given, key)) is not None:
            if (setting := getattr(config.rollout, key)) and not setting.startswith(_OBJECT):
                raise ConfigError(f"Both `{key}` and rollout.{key}={setting} are given. Leave one out.")
            values[f"rollout.{key}"] = _reference(thing, key)
    if values and not has_sampler(config):
        raise ConfigError("This run samples nothing, so it takes no tools, environment or agent.")
    return with_values(config, values)


def without_objects(rollout: RolloutConfig, given: Given) -> RolloutConfig:
    """The settings to pass to `load_agent` beside the objects. It raises if one that they name wasn't given."""
    remaining: dict[str, Any] = {}
    for key, entries in (("tools", rollout.tools), ("environment", [rollout.environment]), ("agent", [rollout.agent])):
        objects = [entry for entry in entries if entry and entry.startswith(_OBJECT)]
        if objects and not getattr(given, key):
            raise ConfigError(
                f"rollout.{key}: `{objects[0].removeprefix(_OBJECT)}` was given to `train` as an object. Pass it "
                f"again as `{key}=`, or set rollout.{key} to its `file.py:name`."
            )
        if objects:
            remaining[key] = [entry for entry in entries if entry not in objects] if key == "tools" else None
    return replace(rollout, **remaining)


def _reference(thing: object, key: str) -> str:
    if isinstance(thing, str):
        raise ConfigError(f"`{key}` takes objects. A name such as {thing!r} goes in rollout.{key}.")
    return _OBJECT + name_of(unwrap_partial(thing))


def listed(rewards: Reward | Sequence[Reward]) -> list[Reward]:
    """A list of rewards, also from a single one."""
    if callable(rewards) or (isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)):
        return [rewards]
    return list(rewards)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _check_function(function: Callable[..., object], key: str, arguments: list[str]) -> None:
    """Refuses now what would fail only after the model has loaded, or never run at all."""
    wanted = f"a plain function of ({', '.join(arguments)})"
    if not callable(function):
        raise ConfigError(f"{key}: {function!r} must be {wanted}.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"{key}: `{name_of(function)}` must be {wanted}, without `async` or `yield`.")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise ConfigError(f"{key}: `{name_of(function)}` must be {wanted}: {error}.") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
