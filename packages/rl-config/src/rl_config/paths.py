"""Tells local paths from hub ids, and makes the paths absolute."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rl_config.schema import Config

_NAME = r"\w[\w.-]*"
_SPLIT = r"\w[\w.-]*(?:\[[^\[\]]*\])?"
_HUB_MODEL = re.compile(rf"{_NAME}(/{_NAME})?")
_HUB_DATASET = re.compile(rf"({_NAME}/{_NAME})(?:(?::([^:\[\]/]+))?:({_SPLIT}(?:\+{_SPLIT})*))?")
# More than can be read, so that `data/a.txt` is reported as a file and not looked up on the hub.
_DATA_SUFFIX = re.compile(r".*\.(jsonl?|ndjson|parquet|[ct]sv|txt|xlsx?|arrow|gz|zip|zst)", re.IGNORECASE)


class HubDataset(NamedTuple):
    name: str
    subset: str | None
    split: str | None


def hub_dataset(source: str, folder: Path) -> HubDataset | None:
    """The parts of `owner/name[[:subset]:split]`; None for a source that names a file, as seen from `folder`."""
    match = _HUB_DATASET.fullmatch(source)
    if not match or _DATA_SUFFIX.fullmatch(source) or os.path.lexists(folder / source):
        return None
    return HubDataset(*match.groups())


def make_absolute(config: Config, folder_of: Callable[[str], Path]) -> None:
    """Changes `config` in place. `folder_of` says what the path under a key is relative to."""

    def absolute(path: str, key: str) -> str:
        return path and os.path.abspath(folder_of(key) / os.path.expanduser(path))

    def model_path(path: Any, key: str) -> Any:
        local = isinstance(path, str) and (not _HUB_MODEL.fullmatch(path) or os.path.lexists(folder_of(key) / path))
        return absolute(path, key) if local else path

    trainer, critic = config.trainer, config.critic.model
    config.model.path = model_path(config.model.path, "model.path")
    if "path" in critic:
        critic["path"] = model_path(critic["path"], "critic.model.path")
    for name, sources in (("train", config.data.train), ("val", config.data.val)):
        for index, source in enumerate(sources):
            if not hub_dataset(source, folder_of(key := f"data.{name}.{index}")):
                sources[index] = absolute(source, key)
    for index, function in enumerate(config.reward.functions):
        if match := re.fullmatch(r"(.*\.py)(:[^:/]*)?", function.name):
            function.name = absolute(match[1], f"reward.functions.{index}.name") + (match[2] or "")
    trainer.output_dir = trainer.output_dir and absolute(trainer.output_dir, "trainer.output_dir")
    trainer.replay = trainer.replay and absolute(trainer.replay, "trainer.replay")
