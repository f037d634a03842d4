"""The named sources of `data.train` and `data.val`."""

import os
import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from rl_config.schema import Config
from rl_config.sections.data import SourceConfig
from rl_config.support.task_sets import file_of

DATA_KEYS = ("prompt_key", "answer_key", "system_prompt")
EPISODE_KEYS = ("tools", "environment", "agent")


def paths_of(entry: str | SourceConfig) -> list[str]:
    """The files or data sets of one entry."""
    path = entry if isinstance(entry, str) else entry.path
    return [path] if isinstance(path, str) else path


def source_settings(config: Config) -> dict[str, dict[str, Any]]:
    """By name, the settings of the sources that have any. A name has the same ones in training and in validation."""
    settings: dict[str, dict[str, Any]] = {}
    for split in ("train", "val"):
        for name, source in named_sources(config, split).items():
            if stated := stated_settings(source):
                settings[name] = stated | settings.get(name, {})
    return settings


def stated_settings(source: SourceConfig) -> dict[str, Any]:
    return {key: value for key in (*DATA_KEYS, *EPISODE_KEYS) if (value := getattr(source, key)) not in (None, [])}


def source_configs(config: Config) -> dict[str, Config]:
    """For each source with settings of its own, the config that its rows are read, rendered and sampled with.

    They share every section but `data` and `rollout` with `config`.
    """
    configs = {}
    for name, settings in source_settings(config).items():
        stated: dict[str, Any] = {key: settings[key] or None for key in DATA_KEYS if key in settings}
        data = replace(config.data, **stated)
        rollout = config.rollout
        if settings.keys() & EPISODE_KEYS:
            episodes: dict[str, Any] = {key: settings.get(key) for key in EPISODE_KEYS}
            rollout = replace(rollout, **episodes | {"tools": settings.get("tools", [])})
        if "agent" in settings:
            data.system_prompt = None  # An agent writes its own messages.
        configs[name] = replace(config, data=data, rollout=rollout)
    return configs


def episode_keys(config: Config) -> set[str]:
    """Those of `tools`, `environment` and `agent` that the run has, for all rows or for some source."""
    stated = {key for settings in source_settings(config).values() for key in settings}
    return {key for key in EPISODE_KEYS if getattr(config.rollout, key) or key in stated}


def named_sources(config: Config, split: str) -> dict[str, SourceConfig]:
    """The entries of `data.train` or `data.val` by name. Empty if all are plain paths, whose rows have no source."""
    return {str(source.name): source for source in as_sources(getattr(config.data, split))}


def as_sources(entries: list[str | SourceConfig]) -> list[SourceConfig]:
    """Each entry with its name filled in, or none if all are plain paths."""
    if all(isinstance(entry, str) for entry in entries):
        return []
    sources = [SourceConfig(path=entry) if isinstance(entry, str) else entry for entry in entries]
    return [replace(source, name=source.name or _default_name(paths_of(source)[0])) for source in sources]


def source_weights(config: Config) -> dict[str, float]:
    """The weight of each source of `data.train`. Empty if none states one, so that all rows are shuffled together."""
    sources = named_sources(config, "train")
    if all(source.weight is None for source in sources.values()):
        return {}
    return {name: 1.0 if source.weight is None else source.weight for name, source in sources.items()}


def reward_sources(config: Config) -> dict[str, list[str]]:
    """The `sources` of each reward, by a key such as `reward.functions.0`."""
    return {
        f"reward.{kind}.{index}": reward.sources
        for kind in ("functions", "models", "services")
        for index, reward in enumerate(getattr(config.reward, kind))
    }


def source_names(config: Config) -> set[str]:
    """Every name that the config gives to a source, or lists for a reward."""
    listed = (name for names in reward_sources(config).values() for name in names)
    return {*named_sources(config, "train"), *named_sources(config, "val"), *listed}


def _default_name(path: str) -> str:
    """A file's name without its suffix, a hub data set's without its owner, or the task of `library:task`."""
    if file := file_of(path):
        return PurePath(file).stem
    if os.path.isabs(path):
        return PurePath(PurePath(path).name.partition("@")[0]).stem
    first, *rest = re.split("[:?]", path)
    return rest[0] if rest and "/" not in first else first.rpartition("/")[2]
