"""The schema seen as dotted keys."""

import copy
import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rl_config.errors import ConfigError
from rl_config.schema import Config
from rl_config.sections.engine import FsdpOptions
from rl_config.sections.local_sampler import LocalSamplerOptions

BUILT_IN_OPTIONS = {"actor.options": FsdpOptions, "rollout.options": LocalSamplerOptions}


class Setting(NamedTuple):
    hint: Any
    field: dataclasses.Field[Any]

    @property
    def help(self) -> str:
        return str(self.field.metadata.get("help", ""))

    def default(self) -> Any:
        """A fresh default, or `dataclasses.MISSING` for a setting that must be given."""
        factory = self.field.default_factory
        return self.field.default if factory is dataclasses.MISSING else factory()


@functools.cache
def settings_of(cls: type) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    return {field.name: Setting(hints[field.name], field) for field in dataclasses.fields(cls) if field.init}


def is_section(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint)


def item_hint(hint: Any) -> Any:
    """The type of a list's items; None if `hint` is no list."""
    return typing.get_args(hint)[0] if typing.get_origin(hint) is list else None


def long_form(hint: Any) -> Any:
    """The section of a hint such as `str | SourceConfig`. Any other hint is returned as it is."""
    options = typing.get_args(hint) if isinstance(hint, types.UnionType) else ()
    return next(filter(is_section, options), hint)


def is_open(hint: Any) -> bool:
    """Whether the schema leaves the keys below this one free."""
    return hint is Any or typing.get_origin(hint) is dict


def join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def walk(cls: type = Config, prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """Every key below `cls`, sections included, in the order of the schema. `0` stands for any item of a list."""
    for name, setting in settings_of(cls).items():
        key = join(prefix, name)
        yield key, setting
        if is_section(setting.hint):
            yield from walk(setting.hint, key)
        elif is_section(item := long_form(item_hint(setting.hint))):
            yield from walk(item, join(key, 0))
        elif key in BUILT_IN_OPTIONS:
            yield from walk(BUILT_IN_OPTIONS[key], key)


def lookup(config: Config, key: str) -> Any:
    """The value of a dotted key. A number in it is a place in a list, as in `data.train.0.weight`."""
    value: Any = config
    for name in key.split("."):
        value = value[int(name)] if isinstance(value, list) else getattr(value, name)
    return value


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy of `config` in which these dotted keys have these values. They aren't checked."""
    changed = copy.deepcopy(config)
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        setattr(lookup(changed, section), name, value)
    return changed


def unknown_key(key: str, cls: type, prefix: str) -> ConfigError:
    """The error for `key`, which the section `cls` at `prefix` doesn't have."""
    known = {name: setting for name, setting in walk() if not name.startswith(f"{prefix}.")} | dict(walk(cls, prefix))
    if key in known:
        return ConfigError(f"Write {key} as nested sections. Dotted keys are for key=value overrides.")
    last = key.rpartition(".")[2].lower()

    def likeness(candidate: str) -> float:
        spelled_out = "_" in last and last.replace("_", " ") in known[candidate].help  # learning_rate for lr
        same_stem = is_section(known[candidate].hint) and candidate[:5] == key[:5]  # training for trainer
        return max(_ratio(last, candidate.rpartition(".")[2]), 0.9 * spelled_out, 0.8 * (same_stem and "." not in key))

    close = [candidate for candidate in known if likeness(candidate) >= 0.75]
    siblings = [join(prefix, name) for name in settings_of(cls)]
    nearest = max(close or siblings or known, key=lambda candidate: 2 * likeness(candidate) + _ratio(key, candidate))
    message = f"Unknown key {key}. Did you mean {nearest}?"
    if not (close and nearest.startswith(prefix)):
        message += f" {prefix or 'The top level'} has: {', '.join(settings_of(cls)) or 'no keys'}."
    return ConfigError(message)


def _ratio(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()
