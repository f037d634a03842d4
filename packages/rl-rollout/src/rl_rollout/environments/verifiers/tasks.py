"""Loads a task set of verifiers, and gives its tasks as rows."""

import copy
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders

from rl_config import ConfigError
from rl_config.support.code import load_module, summary
from rl_config.support.task_sets import TASK_COLUMN, TaskSetSource
from rl_rollout.environments.verifiers import harness as chat_harness
from rl_rollout.environments.verifiers.guards import check_task, check_toolsets, install_guards

# verifiers finds a harness or a task set by importing a name without dots.
_HARNESS = "rl_stack_chat"
sys.modules[_HARNESS] = chat_harness


def read_rows(source: TaskSetSource, what: str) -> list[dict[str, Any]]:
    state = random.getstate()
    try:
        with _named_errors(what), redirect_stdout(sys.stderr):
            task_set = load_environment(source, what).taskset
            tasks = task_set.skip(source.start)
            if source.size is None and not tasks.bounded:
                raise ConfigError("It never ends. Say how many tasks to take, as in `?rows=1000`.")
            return [_row(task, task_set, source) for task in (tasks.take(source.size) if source.size else tasks)]
    finally:
        # A task set may seed it.
        random.setstate(state)


def load_environment(source: TaskSetSource, what: str, max_turns: int | None = None) -> Any:
    """The task set's `Env`, with the policy in a plain chat as its one agent."""
    install_guards()
    with _named_errors(what):
        name = _plugin_name(source.name)
        settings = {"taskset": {**source.settings, "id": name}}
        agents = agent_config_fields(_resolved(settings))
        if len(agents) != 1:
            raise ConfigError(f"It has the agents {', '.join(agents)}. Only task sets with one are supported.")
        [(role, agent)] = agents.items()
        bundled = loaders.default_harness_id(name)
        harness = agent.harness.id if agent.harness else "null" if bundled == "bash" else bundled
        if harness != "null":
            raise ConfigError(
                f"It asks for the harness `{harness}`. Only `null` is supported, which runs no code of the model's."
            )
        limits = [limit for limit in (agent.max_turns, max_turns) if limit is not None]
        ours = {"harness": {"id": _HARNESS}, "runtime": {"type": "subprocess"}, "model": None, "client": None}
        config = _resolved(settings | {role: ours | {"max_turns": min(limits, default=None)}})
        environment = loaders.load_environment(config)
        check_toolsets(environment.taskset.toolsets(environment.taskset.config))
        return environment


def rebuilt_task(task_set: Any, data: dict[str, Any]) -> Any:
    """The task of a row's data, made as verifiers' own server makes it."""
    kind = task_set.task_type()
    return kind(kind.data_type().model_validate(data), task_set.config.task)


def _resolved(settings: dict[str, Any]) -> Any:
    """verifiers puts its own objects into the dicts that it is given."""
    return loaders.resolve_env_config(copy.deepcopy(settings))


def _plugin_name(name: str) -> str:
    if not name.endswith(".py"):
        return name
    path = Path(name).absolute()
    module = load_module(name, "The task set")
    if module.__name__ != path.stem or not path.stem.isidentifier() or path.stem != path.stem.lower():
        raise ConfigError("Give the file a name in lower case that can be imported, and that no other module has.")
    if loaders.import_taskset(path.stem) is not module:
        raise ConfigError(f"verifiers has a task set `{path.stem}` of its own. Give the file another name.")
    return path.stem


def _row(task: Any, task_set: Any, source: TaskSetSource) -> dict[str, Any]:
    check_task(task)
    data = task.data
    stored: dict[str, Any] = {"source": source.key, "data": data.model_dump(mode="json")}
    rebuilt = rebuilt_task(task_set, stored["data"])
    if (type(rebuilt), rebuilt.data, rebuilt.config) != (type(task), data, task.config):
        raise ConfigError(
            f"Task {data.idx} can't be rebuilt from its data, so it would be scored as another. Each task must be a "
            f"{type(rebuilt).__name__} with the task set's `config.task`, and its data must be fit for JSON."
        )
    return {"prompt": data.prompt_text.strip() or data.name or f"Task {data.idx}", TASK_COLUMN: json.dumps(stored)}


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error) if str(error).startswith(what) else f"{what}: {error}") from None
    except Exception as error:
        raise ConfigError(f"{what} didn't load as a task set of verifiers 0.4: {summary(error)}") from None
