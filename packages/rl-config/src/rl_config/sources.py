"""The named sources of `data.train` and `data.val`."""

import os
import re
from dataclasses import replace
from pathlib import PurePath

from rl_config.schema import Config
from rl_config.sections.data import SourceConfig


def paths_of(entry: str | SourceConfig) -> list[str]:
    """The files or data sets of one entry."""
    path = entry if isinstance(entry, str) else entry.path
    return [path] if isinstance(path, str) else path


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
    if os.path.isabs(path):
        return PurePath(PurePath(path).name.partition("@")[0]).stem
    first, *rest = re.split("[:?]", path)
    return rest[0] if rest and "/" not in first else first.rpartition("/")[2]
