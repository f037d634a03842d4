"""Tools and environments as a host's program: the side of `ToolLoop` that touches the user's code."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_config import RolloutConfig
from rl_config.support.pickling import pack
from rl_rollout.environments.loading import (
    EnvironmentKind,
    Factory,
    close_environment,
    inspect_environment,
    load_factories,
    load_tools,
)
from rl_rollout.environments.results import as_reward, cut, observation_text
from rl_rollout.environments.schemas import Description
from rl_rollout.environments.tools import Scene, Tool, plain_text
from rl_rollout.hosts.calls import wait
from rl_rollout.hosts.failure import Failure


class Offer(NamedTuple):
    tools: list[Description]
    environments: dict[str | None, EnvironmentKind]


class ToolResult(NamedTuple):
    text: str
    packed_list: bytes | str | None
    """The result itself, if it is a list that wasn't cut. TRL gives that to rewards."""
    rewards: list[float]


class StepResult(NamedTuple):
    observation: str
    reward: float | None
    done: bool


@dataclass
class ToolProgram:
    """Each entry is a setting's text or an object."""

    config: RolloutConfig
    tool_entries: dict[str, Any]
    """By the name that messages give each."""
    environment_entry: Any

    def load(self) -> None:
        entries = self.tool_entries.items()
        self._tools = [tool for what, entry in entries for tool in load_tools(entry, what, self.config)]
        self._factories: dict[str | None, Factory] = {}
        if self.environment_entry is not None:
            seconds = self.config.tool_timeout_seconds
            self._factories = load_factories(self.environment_entry, "rollout.environment", seconds)

    def describe(self) -> Offer:
        seconds = self.config.tool_timeout_seconds
        kinds = {}
        for name, make in self._factories.items():
            kinds[name] = inspect_environment(make, "rollout.environment", seconds)
        return Offer([tool.description for tool in self._tools], kinds)

    def session(self, row: Mapping[str, Any], environment: str | None) -> "ToolSession":
        tools = {tool.description.name: tool for tool in self._tools}
        return ToolSession(tools, self._factories.get(environment), Scene(row))


class ToolSession:
    """One episode's calls. Each text is cut to `characters`, so that a huge one never leaves the host."""

    def __init__(self, tools: dict[str, Tool], make: Factory | None, scene: Scene) -> None:
        self._tools, self._make, self._scene = tools, make, scene

    def reset(self, characters: int | None) -> str:
        """Builds the environment, and gives what it adds to the prompt."""
        assert self._make is not None
        self._scene.environment = wait(self._make())
        opening = wait(_reset(self._scene.environment, self._scene.row))
        return _observation(opening, characters) if opening else ""

    def use_tool(
        self, name: str, arguments: dict[str, Any], messages: list[dict[str, Any]], characters: int
    ) -> ToolResult:
        scene = self._scene
        scene.messages, scene.rewards = messages, []
        if tool := self._tools.get(name):
            result = wait(tool.call(arguments, scene))
            whole = tool.read(result, scene)
        else:
            result = wait(getattr(scene.environment, name)(**arguments))
            whole = plain_text(result, scene)
        text = cut(whole, characters)
        packed = pack(list(result), result) if isinstance(result, list) and text == whole else None
        return ToolResult(text, packed, scene.rewards)

    def step(self, text: str, reply: str, thinking: str, characters: int) -> StepResult:
        result = wait(_step(self._scene.environment, text, {"reply": reply, "thinking": thinking}))
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise Failure(f"`step` must return (observation, reward, done), not {result!r:.200}.", fatal=True)
        observation, reward, done = result
        reward = as_reward(reward, "`step`")
        return StepResult("" if done else _observation(observation, characters), reward, bool(done))

    def get_reward(self) -> float | None:
        return as_reward(wait(self._scene.environment.get_reward()), "`get_reward`")

    def copy_environment(self) -> bytes | str:
        return pack(self._scene.environment)

    def close(self) -> None:
        environment, self._scene.environment = self._scene.environment, None
        close_environment(environment)


def _observation(value: Any, characters: int | None) -> str:
    try:
        return cut(observation_text(value), characters)
    except ValueError as error:
        raise Failure(str(error), fatal=True) from None


def _reset(environment: Any, row: Mapping[str, Any]) -> Any:
    """Passes the columns that `reset` takes, or as `row` all of them."""
    wanted, columns = inspect.signature(environment.reset).parameters, copy.deepcopy(dict(row))
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return environment.reset(**columns)
    return environment.reset(**{name: value for name, value in ({"row": columns} | columns).items() if name in wanted})


def _step(environment: Any, text: str, parts: dict[str, str]) -> Any:
    """Parameters named `reply` and `thinking` get those. A first one of any other name gets the whole text."""
    first, *others = [*inspect.signature(environment.step).parameters] or [""]
    return environment.step(parts.get(first, text), **{name: parts[name] for name in others if name in parts})
