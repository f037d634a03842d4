"""Loads what `rollout.tools` and `rollout.environment` name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_config import ConfigError
from rl_config.support.code import load_module, load_object, summary
from rl_rollout.environments import verl
from rl_rollout.environments.tools import Scene, Tool, by_keywords, schema_of


@dataclass(frozen=True)
class Environment:
    make: Callable[[], Any]
    tools: list[Tool]
    steps: bool
    """Whether its `step` answers each turn that calls no tool."""


def load_tools(reference: str, what: str) -> list[Tool]:
    if reference.endswith((".yaml", ".yml")):
        return verl.config_tools(Path(reference), what)
    if reference.endswith(".py"):
        module = load_module(reference, what)
        functions = [f for f in vars(module).values() if inspect.isfunction(inspect.unwrap(f) if callable(f) else f)]
        public = [f for f in functions if f.__module__ == module.__name__ and not f.__name__.startswith("_")]
    else:
        functions = public = [load_object(reference, what)]
        if inspect.isclass(functions[0]) and hasattr(functions[0], "execute"):
            return [verl.class_tool(functions[0], {}, None, what)]
    tools = verl.function_tools(functions, what) or [
        Tool(schema_of(function, what), by_keywords(function)) for function in dict.fromkeys(public)
    ]
    if not tools:
        raise ConfigError(f"{what}: {reference} defines no public function. Name a class as `file.py:Class`.")
    return tools


def load_environments(reference: str, what: str = "rollout.environment") -> dict[str | None, Environment]:
    """By the value of a row's `environment` column; or by None, if there is only one."""
    where, _, name = reference.rpartition(":")
    found = getattr(load_module(where, what), name, None) if where else None
    factories = found if isinstance(found, dict) else {None: load_object(reference, what)}
    return {key: _environment(factory, what) for key, factory in factories.items()}


def _environment(make: Callable[[], Any], what: str) -> Environment:
    try:
        sample = make()
    except Exception as error:
        raise ConfigError(f"{what} can't be built without arguments. {summary(error)}") from None
    # From the class, since looking at an instance's properties would run them.
    names = [name for name, _ in inspect.getmembers(type(sample), inspect.isfunction) if not name.startswith("_")]
    if "reset" not in names:
        raise ConfigError(f"{what}: {type(sample).__name__} has no method `reset`.")
    if "step" in names and inspect.signature(sample.step).return_annotation not in (str, "str"):
        return Environment(make, [], steps=True)
    methods = [name for name in names if name not in ("reset", "get_reward")]
    tools = [Tool(schema_of(getattr(sample, name), what), functools.partial(_method, name)) for name in methods]
    return Environment(make, tools, steps=False)


def _method(name: str, arguments: dict[str, Any], scene: Scene) -> Any:
    return getattr(scene.environment, name)(**arguments)
