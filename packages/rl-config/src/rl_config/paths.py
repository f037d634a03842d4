"""Tells local paths from hub ids, and makes the paths absolute."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rl_config.schema import Config
from rl_config.sections.data import SourceConfig
from rl_config.sections.rollout import RolloutConfig
from rl_config.support.endpoints import is_url
from rl_config.support.reasoning_gym import PREFIX as GYM_PREFIX
from rl_config.support.task_sets import PREFIX as TASK_SET_PREFIX
from rl_config.support.task_sets import file_of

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


def is_hub_model(name: str, folder: Path) -> bool:
    """Whether it has the form of a model id, and names nothing as seen from `folder`."""
    return bool(_HUB_MODEL.fullmatch(name)) and not os.path.lexists(folder / name)


def make_absolute(config: Config, folder_of: Callable[[str], Path]) -> None:
    """Changes `config` in place. `folder_of` says what the path under a key is relative to."""

    def absolute(path: str, key: str) -> str:
        return path and os.path.abspath(folder_of(key) / os.path.expanduser(path))

    def model_path(path: Any, key: str) -> Any:
        return absolute(path, key) if isinstance(path, str) and not is_hub_model(path, folder_of(key)) else path

    def data_path(path: str, key: str) -> str:
        if file := file_of(path):
            return TASK_SET_PREFIX + absolute(file, key) + path.removeprefix(TASK_SET_PREFIX + file)
        if path.startswith((GYM_PREFIX, TASK_SET_PREFIX)) or hub_dataset(path, folder_of(key)):
            return path
        return absolute(path, key)

    def code_path(name: Any, key: str) -> Any:
        match = re.fullmatch(r"(.*\.(?:py|ya?ml|json))(:[^:/]*)?", name or "")
        return absolute(match[1], key) + (match[2] or "") if match and not is_url(name) else name

    def episode_paths(section: RolloutConfig | SourceConfig, key: str) -> None:
        section.tools = [code_path(tool, f"{key}.tools.{index}") for index, tool in enumerate(section.tools)]
        section.environment = code_path(section.environment, f"{key}.environment")
        section.agent = code_path(section.agent, f"{key}.agent")

    trainer, critic, rollout, algorithm = config.trainer, config.critic.model, config.rollout, config.algorithm
    config.model.path = model_path(config.model.path, "model.path")
    template = config.model.chat_template
    config.model.chat_template = template and absolute(template, "model.chat_template")
    if "path" in critic:
        critic["path"] = model_path(critic["path"], "critic.model.path")
    for name, sources in (("train", config.data.train), ("val", config.data.val)):
        for index, source in enumerate(sources):
            key = f"data.{name}.{index}"
            if isinstance(source, str):
                sources[index] = data_path(source, key)
                continue
            if isinstance(source.path, str):
                source.path = data_path(source.path, f"{key}.path")
            else:
                source.path = [data_path(path, f"{key}.path.{number}") for number, path in enumerate(source.path)]
            episode_paths(source, key)
    config.data.curriculum = code_path(config.data.curriculum, "data.curriculum")
    for index, function in enumerate(config.reward.functions):
        function.name = code_path(function.name, f"reward.functions.{index}.name")
    for index, model in enumerate(config.reward.models):
        model.path = model_path(model.path, f"reward.models.{index}.path")
    episode_paths(rollout, "rollout")
    algorithm.advantage = code_path(algorithm.advantage, "algorithm.advantage")
    algorithm.loss = code_path(algorithm.loss, "algorithm.loss")
    algorithm.teacher = model_path(algorithm.teacher, "algorithm.teacher")
    trainer.output_dir = trainer.output_dir and absolute(trainer.output_dir, "trainer.output_dir")
    trainer.resume_from = trainer.resume_from and absolute(trainer.resume_from, "trainer.resume_from")
    trainer.replay = trainer.replay and absolute(trainer.replay, "trainer.replay")
