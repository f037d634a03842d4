"""How a data source names a task set of verifiers: `verifiers:NAME[?setting=value&...]`."""

import json
import re
from pathlib import PurePath
from typing import Any, NamedTuple

import yaml

from rl_config.errors import ConfigError

AGENT = "verifiers"
"""The value of `rollout.agent` that plays such a source's rows."""
PREFIX = "verifiers:"
TASK_COLUMN = "verifiers"
"""Holds, as JSON, the `source`'s key and the task's `data`."""

_SOURCE = re.compile(rf"{PREFIX}(?P<name>[^?]+)(?:\?(?P<settings>[\w.]+=[^&]*(?:&[\w.]+=[^&]*)*))?")


def file_of(source: str) -> str | None:
    """The Python file of a data source that is a task set in one."""
    name = source.removeprefix(PREFIX).partition("?")[0]
    return name if source.startswith(PREFIX) and name.endswith(".py") else None


class TaskSetSource(NamedTuple):
    name: str
    """An installed task set's id, or a Python file."""
    settings: dict[str, Any]
    """The task set's own."""
    start: int
    size: int | None

    @property
    def key(self) -> str:
        """Equal for sources whose tasks are played alike, also after the project has moved."""
        return f"{PurePath(self.name).name} {json.dumps(self.settings, sort_keys=True)}"

    @classmethod
    def of(cls, source: str, what: str) -> "TaskSetSource":
        if not (parts := _SOURCE.fullmatch(source)):
            raise ConfigError(f"{what}: write a task set as {PREFIX}NAME, or as {PREFIX}tasks.py?split=test&rows=100.")
        settings: dict[str, Any] = {}
        for pair in parts["settings"].split("&") if parts["settings"] else ():
            name, _, text = pair.partition("=")
            *outer, last = name.split(".")
            section = settings
            try:
                for part in outer:
                    section = section.setdefault(part, {})
                section[last] = json.loads(json.dumps(yaml.safe_load(text), default=str))
            except (yaml.YAMLError, TypeError, AttributeError):
                raise ConfigError(f"{what}: the value of `{name}` isn't YAML, or is given twice.") from None
        start, size = settings.pop("rows_from", 0), settings.pop("rows", None)
        for name, value, least in (("rows_from", start, 0), ("rows", 1 if size is None else size, 1)):
            if type(value) is not int or value < least:
                raise ConfigError(f"{what}: `{name}` must be a whole number of {least} or more.")
        return cls(parts["name"], settings, start, size)
