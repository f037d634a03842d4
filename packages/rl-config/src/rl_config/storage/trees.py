"""Settings as plain nested dicts and lists, before their values are checked."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rl_config.checks.limits import check_size
from rl_config.errors import ConfigError
from rl_config.keys import is_open, is_section, item_hint, join, settings_of, unknown_key
from rl_config.sections.reward import RewardFunctionConfig, RewardModelConfig, RewardServiceConfig

SHORT_FORMS = {RewardFunctionConfig: "name", RewardModelConfig: "path", RewardServiceConfig: "url"}
"""Sections that may be written as the value of one key."""


def to_tree(value: Any, key: str = "", depth: int = 0) -> Any:
    """A deep copy that holds only what YAML can."""
    check_size(key, depth=depth)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Not the declared fields: an assignment to a misspelt attribute must show up as an unknown key.
        value = vars(value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {name: to_tree(item, join(key, name), depth + 1) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [to_tree(item, join(key, index), depth + 1) for index, item in enumerate(value)]
    if getattr(value, "shape", None) == ():  # a NumPy scalar, as a sweep produces
        return to_tree(value.item(), key)
    raise ConfigError(f"{key} must be text, a number, true, false, null, a list or a mapping, not {value!r}.")


def expand(hint: Any, value: Any, key: str) -> Any:
    """Spells out short forms and defaults, and refuses unknown keys. What has the wrong type is left as it is."""
    if isinstance(value, str) and re.fullmatch(r"\$\{[^:]*\}|\$\{oc\.(decode|create|select):.*\}", value):
        return value  # Its shape is known only once it is resolved.
    if item := item_hint(hint):
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [expand(item, entry, join(key, index)) for index, entry in enumerate(items)]
    if hint in SHORT_FORMS and isinstance(value, str):
        value = {SHORT_FORMS[hint]: value}
    if value is None and hint is not Any and (is_section(hint) or is_open(hint)):
        value = {}
    if not (is_section(hint) and isinstance(value, dict)):
        return value
    settings = settings_of(hint)
    for name in value:
        if name not in settings:
            raise unknown_key(join(key, name), hint, key)
    defaults = {name: setting.default() for name, setting in settings.items() if name not in value}
    given = {name: to_tree(entry) for name, entry in defaults.items() if entry is not dataclasses.MISSING} | value
    return {name: expand(settings[name].hint, given[name], join(key, name)) for name in settings if name in given}
