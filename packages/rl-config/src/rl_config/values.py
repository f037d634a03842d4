"""Checks values against the types and bounds of a dataclass, and builds it."""

import dataclasses
import json
import operator
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, cast

from rl_config.errors import ConfigError
from rl_config.keys import Setting, is_open, is_section, item_hint, join, settings_of
from rl_config.storage.trees import expand, to_tree

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", types.NoneType: "null"}


def parse_options[T](cls: type[T], values: Mapping[str, Any], key: str) -> T:
    """Builds the dataclass `cls` from `values`. Messages name its settings as below `key`, such as `actor.options`."""
    return cast(T, _convert(cls, expand(cls, to_tree(values, key), key), key))


def show(value: Any) -> str:
    """A value as it would be written in a config file."""
    return json.dumps(value, ensure_ascii=False, default=str)


def alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def describe(hint: Any) -> str:
    if len(options := alternatives(hint)) > 1:
        return " or ".join(map(describe, options))
    if typing.get_origin(hint) is Literal:
        return " or ".join(map(show, typing.get_args(hint)))
    if item_hint(hint):
        return "a list"
    return "a mapping" if is_section(hint) or is_open(hint) else _NOUNS.get(hint, str(hint))


def describe_bounds(setting: Setting) -> str:
    return " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in _bounds(setting).items())


def _bounds(setting: Setting) -> dict[str, float]:
    return {name: limit for name in _BOUNDS if (limit := setting.field.metadata.get(name)) is not None}


def _convert(hint: Any, value: Any, key: str) -> Any:
    for option in alternatives(hint):
        if not _fits(option, value):
            continue
        if is_section(option):
            given = expand(option, value, key)
            return option(**{name: _setting(s, given, name, key) for name, s in settings_of(option).items()})
        if item := item_hint(option):
            return [_convert(item, entry, join(key, index)) for index, entry in enumerate(value)]
        if typing.get_origin(option) is dict:
            return {name: _convert(typing.get_args(option)[1], entry, join(key, name)) for name, entry in value.items()}
        return option(value) if option in (int, float) else value
    advice = " Put it in quotes if it is meant as text." if str in alternatives(hint) and value is not None else ""
    if isinstance(value, str) and {int, float} & {*alternatives(hint)} and re.fullmatch(r"[-+]?\d[\d.,eE+-]*", value):
        advice = " Write a number without quotes, commas or leading zeros."
    if isinstance(value, dict) and not all(isinstance(name, str) for name in value):
        advice = " Put its keys in quotes: YAML doesn't read yes, no or a number as text."
    raise ConfigError(f"{key} must be {describe(hint)}, not {show(value)}.{advice}")


def _setting(setting: Setting, given: dict[str, Any], name: str, section: str) -> Any:
    key = join(section, name)
    if (value := given.get(name, dataclasses.MISSING)) is dataclasses.MISSING:
        raise ConfigError(f"{key} is required. {setting.help}".strip())
    value = _convert(setting.hint, value, key)
    if isinstance(value, int | float) and not all(_BOUNDS[n](value, limit) for n, limit in _bounds(setting).items()):
        raise ConfigError(f"{key} must be {describe_bounds(setting)}, not {show(value)}.")
    return value


def _fits(hint: Any, value: Any) -> bool:
    if hint is Any:
        return True
    if hint in (int, float):
        finite = type(value) in (int, float) and abs(value) <= sys.float_info.max
        return finite and (hint is float or value == int(value))
    if typing.get_origin(hint) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in typing.get_args(hint))
    if is_section(hint) or is_open(hint):
        return isinstance(value, dict) and all(isinstance(name, str) for name in value)
    return type(value) is (typing.get_origin(hint) or hint)
