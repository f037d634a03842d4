"""The ways in to the libraries that are extras. Each is imported only once a setting asks for it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from rl_config import ConfigError, DataConfig, paths_of
from rl_config.support.task_sets import AGENT, PREFIX, TaskSetSource


def require_extra(extra: str, module: str, what: str) -> None:
    if not find_spec(module):
        raise ConfigError(f"{what} needs {module}, which is not installed. Install rl-trainer[{extra}].")


def task_set_rows(source: str, key: str) -> list[dict[str, Any]]:
    """The rows of a data source `verifiers:NAME`. `key` is its setting, for messages."""
    parsed = TaskSetSource.of(source, key)
    require_extra("verifiers", "verifiers", what := f"{key}: {PREFIX}{parsed.name}")
    from rl_rollout.environments.verifiers.tasks import read_rows

    return read_rows(parsed, what)


@dataclass(frozen=True)
class TaskSets:
    """What `rollout.agent=verifiers` plays. Only the settings name code to load, never a row."""

    sources: list[TaskSetSource]
    max_turns: int

    @classmethod
    def of(cls, data: DataConfig | None, agent: object, max_turns: int) -> "TaskSets | None":
        """None for any other agent."""
        if agent != AGENT:
            return None
        paths = [path for entry in ([*data.train, *data.val] if data else []) for path in paths_of(entry)]
        sources = [TaskSetSource.of(path, "data") for path in paths if path.startswith(PREFIX)]
        if not sources:
            raise ConfigError(f"rollout.agent={AGENT} plays task sets, so the data must name one as {PREFIX}NAME.")
        return cls(sources, max_turns)

    def load(self) -> Callable[..., Any]:
        require_extra("verifiers", "verifiers", f"rollout.agent={AGENT}")
        from rl_rollout.environments.verifiers.agent import VerifiersAgent

        return VerifiersAgent(self.sources, self.max_turns)
