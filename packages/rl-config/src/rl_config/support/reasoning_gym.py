"""What the data and the grader of reasoning-gym's tasks agree on."""

import json
from importlib.util import find_spec
from typing import Any

from rl_config.errors import ConfigError

PREFIX = "reasoning-gym:"
"""It starts the name of such a source, and the `data_source` of its rows. The task's name follows."""
ENTRY_COLUMN = "reasoning_gym"
"""Holds, as `dumps` writes them, the task's `settings` and the library's `entry`, which its scorers need whole."""


def require_reasoning_gym(what: str) -> None:
    if not find_spec("reasoning_gym"):
        raise ConfigError(f"{what} needs reasoning-gym, which is not installed. Install rl-trainer[reasoning-gym].")


def dumps(value: Any) -> str:
    """JSON that keeps tuples, and keys that aren't text. Some scorers fail a right answer without them."""
    return json.dumps(_tagged(value))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, tuple):
        return {"$tuple": list(map(_tagged, value))}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {"$items": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    return value


def _untagged(value: dict[str, Any]) -> Any:
    if "$tuple" in value:
        return tuple(value["$tuple"])
    return dict(value["$items"]) if "$items" in value else value
