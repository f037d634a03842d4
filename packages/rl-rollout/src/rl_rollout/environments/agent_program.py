"""The user's agent as a host's program: the side of `EndpointLoop` that touches the user's code."""

import inspect
import os
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_config import ConfigError
from rl_config.support.code import load_object
from rl_rollout.environments.libraries import TaskSets
from rl_rollout.environments.results import as_reward, is_number
from rl_rollout.hosts.calls import wait
from rl_rollout.hosts.failure import Failure


class AgentResult(NamedTuple):
    reward: float | None
    metrics: dict[str, float]
    failure: Failure | None
    """Why there is no reward, though there may be metrics."""


@dataclass
class AgentProgram:
    entry: str | Callable[..., Any] | TaskSets

    def load(self) -> None:
        proxies = urllib.request.getproxies()
        if proxies.keys() & {"http", "all"} and not {"*", "127.0.0.1"} & set(proxies.get("no", "").split(",")):
            os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))
        if isinstance(self.entry, TaskSets):
            self._agent = self.entry.load()
        else:
            self._agent = load_object(self.entry, "rollout.agent") if isinstance(self.entry, str) else self.entry

    def describe(self) -> None:
        try:
            inspect.signature(self._agent).bind({}, "")
        except TypeError as error:
            name = self.entry if isinstance(self.entry, str) else getattr(self.entry, "__name__", self.entry)
            raise ConfigError(f"rollout.agent `{name}` must take (row, url): {error}.") from None

    def session(self, row: Mapping[str, Any]) -> "AgentSession":
        return AgentSession(self._agent, dict(row))


class AgentSession:
    def __init__(self, agent: Callable[..., Any], row: dict[str, Any]) -> None:
        self._agent, self._row = agent, row

    def run(self, url: str) -> AgentResult:
        """An agent has an event loop of its own, so one that blocks holds up no other."""
        result = wait(self._agent(self._row, url), private_loop=True)
        metrics = {}
        try:
            if isinstance(result, dict):
                metrics = {str(name): float(x) for name, x in result.items() if name != "score" and is_number(x)}
                if "score" not in result:
                    raise Failure(f"It returned a dict without `score`: {result!r:.200}.")
                result = result["score"]
            return AgentResult(as_reward(result, "It"), metrics, None)
        except Failure as failure:
            return AgentResult(None, metrics, failure)

    def close(self) -> None:
        """An agent cleans up for itself."""
