"""Our type for a tool, and plain functions as tools."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_rollout.environments.results import observation_text
from rl_rollout.environments.schemas import Description, describe


@dataclass
class Scene:
    """What a tool may know of the episode that calls it."""

    row: Mapping[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)
    environment: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)


def plain_text(result: Any, _: Scene) -> str:
    return "None" if result is None else observation_text(result)


@dataclass(frozen=True)
class Tool:
    description: Description
    call: Callable[[dict[str, Any], Scene], Any]
    """Takes the model's arguments. Gives the result, or an awaitable of it."""
    read: Callable[[Any, Scene], str] = plain_text
    """From the result to what the model sees."""


def by_keywords(function: Callable[..., Any]) -> Callable[[dict[str, Any], Scene], Any]:
    """The `call` of a plain function."""
    return lambda arguments, _: function(**arguments)


def function_tool(function: Callable[..., Any], what: str) -> Tool:
    return Tool(describe(function, what), by_keywords(function))
