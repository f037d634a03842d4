"""Our type for a tool, and plain functions as tools."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_config import ConfigError
from rl_rollout.agents.messages import observation_text
from rl_rollout.template import Messages

_UNDESCRIBED = "-"


@dataclass
class Scene:
    """What a tool may know of the episode that calls it."""

    row: Mapping[str, Any]
    messages: Messages
    environment: Any = None
    notes: dict[str, Any] = field(default_factory=dict)
    rewards: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    """In the form of the OpenAI API."""
    call: Callable[[dict[str, Any], Scene], Any]
    """Takes the model's arguments. Gives the result, or an awaitable of it."""
    read: Callable[[Any, Scene], str] = lambda result, _: "None" if result is None else observation_text(result)
    """From the result to what the model sees."""

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def by_keywords(function: Callable[..., Any]) -> Callable[[dict[str, Any], Scene], Any]:
    """The `call` of a plain function."""
    return lambda arguments, _: function(**arguments)


def schema_of(function: Callable[..., Any], what: str) -> dict[str, Any]:
    """From hints and docstring. Unlike transformers, it needs no description of each argument."""
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    try:
        summary, described, returns = parse_google_format_docstring(inspect.getdoc(function) or "")
        names = inspect.signature(function).parameters
        lines = "".join(f"    {name}: {(described or {}).get(name) or _UNDESCRIBED}\n" for name in names)
        stand_in = functools.wraps(function)(lambda: None)
        stand_in.__doc__ = f"{summary or function.__name__}\n\nArgs:\n{lines}" + (
            f"Returns:\n {returns}" * bool(returns)
        )
        schema: dict[str, Any] = get_json_schema(stand_in)
    except Exception as error:
        name = getattr(function, "__name__", function)
        raise ConfigError(f"{what}: `{name}` can't be described to the model as a tool. {error}") from None
    for argument in schema["function"]["parameters"]["properties"].values():
        if argument["description"] == _UNDESCRIBED:
            del argument["description"]
    return schema
