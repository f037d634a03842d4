"""What a run was made from: its models by their content, the user's code, and the versions of the packages."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from rl_config import Config, ConfigError, ModelConfig, critic_settings, has_critic, has_sampler, renaming, sampler_of

log = logging.getLogger(__name__)

_PACKAGES = "rl-config rl-controller rl-engines rl-reward rl-rollout rl-trainer torch transformers".split()


class ModelRecord(TypedDict, total=False):
    path: str
    commit: str | None
    """Of a model from the hub."""
    files: dict[str, str]
    """Checksums by name. There are none for a model that only external servers hold."""


class Edit(TypedDict):
    first_step: int
    """The first step whose validation ran the edited code."""
    changed: list[str]


class Branching(TypedDict):
    """Where `trainer.resume_from` has begun a run."""

    run: str
    step: int


class Origin(TypedDict):
    """The key `origin` of `run.json`. All of it is empty for a run that recorded none."""

    models: dict[str, ModelRecord]
    code: dict[str, str]
    edits: list[Edit]
    versions: dict[str, str]
    earlier_versions: list[dict[str, Any]]
    parent: NotRequired[Branching]


def read_origin(run: Path) -> Origin:
    origin = Origin(models={}, code={}, edits=[], versions={}, earlier_versions=[])
    with contextlib.suppress(OSError, ValueError):
        origin.update(json.loads((run / "run.json").read_text()).get("origin", {}))
    return origin


def versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def models_of(config: Config) -> dict[str, ModelConfig]:
    """Each model that the run loads, by the setting that names it."""
    models, mode = {"model.path": config.model}, config.trainer.mode
    if mode != "rollout_only" and has_critic(config):
        models["critic.model.path"] = critic_settings(config)[0]
    if mode != "rollout_only" and config.algorithm.teacher:
        models["algorithm.teacher"] = ModelConfig(path=config.algorithm.teacher)
    for index, model in enumerate(config.reward.models if has_sampler(config) else ()):
        models[f"reward.models.{index}.path"] = ModelConfig(path=model.path)
    return models


def commit_of(config: Config) -> str | None:
    """The commit that `model.path` and `model.revision` name now, if that is a hub model."""
    from rl_controller.models import hub_commit

    return hub_commit(config.model)


def record_models(config: Config) -> dict[str, ModelRecord]:
    """Reads each model once."""
    served_elsewhere = config.trainer.mode == "rollout_only" and sampler_of(config).capabilities.external
    records, known = {}, dict[object, ModelRecord]()
    for key, model in models_of(config).items():
        if key == "model.path" and served_elsewhere:
            records[key] = ModelRecord(path=str(model.path), commit=model.revision)
            continue
        if (model.path, model.revision) not in known:
            with renaming(key):
                known[model.path, model.revision] = _record(model)
        records[key] = known[model.path, model.revision]
    return records


def check_models(run: Path, saved: Mapping[str, ModelRecord], now: Mapping[str, ModelRecord]) -> None:
    """Refuses a model that isn't the one that the run began with."""
    for key, record in now.items():
        if key in saved and (change := difference(key, saved[key], record)):
            pinned = key == "model.path" and saved[key].get("commit")
            remedy = f"Set model.path={saved[key]['path']} model.revision={pinned}" if pinned else "Name that model"
            raise ConfigError(
                f"{key}: {record['path']} is not the model that {run} began with: {change}. "
                f"{remedy}, or choose another trainer.output_dir."
            )


def check_base(run: Path, model: ModelConfig) -> None:
    """Refuses a `model` that isn't the one that `run` trained, if the run recorded that one's content."""
    saved = read_origin(run)["models"].get("model.path", ModelRecord())
    if "files" in saved and (change := difference("model.path", saved, _record(model))):
        raise ConfigError(
            f"{model.path} is not the model that {run} was trained from: {change}. Name that model with --base."
        )


def _record(model: ModelConfig) -> ModelRecord:
    from rl_controller.models import content_checksums, hub_commit

    commit = hub_commit(model)
    return ModelRecord(path=str(model.path), commit=commit, files=content_checksums(replace(model, revision=commit)))


def difference(key: str, saved: ModelRecord, now: ModelRecord) -> str | None:
    if "files" not in saved or "files" not in now:
        place = Path(saved["path"])
        if saved["path"] == now["path"]:
            return None
        if place.is_absolute() and not place.exists():
            log.warning("%s: the run has no checksum of %s, and takes %s for that model.", key, place, now["path"])
            return None
        if not (place.is_dir() and "files" in now):
            return f"that was {saved['path']}"
        saved = _record(ModelConfig(path=saved["path"]))
    before, after = saved["files"], now["files"]
    changed = sorted(name for name in before | after if before.get(name) != after.get(name))
    if not changed:
        return None
    more = {1: "", 2: f", and so does {changed[-1]}"}.get(len(changed), f", and so do {len(changed) - 1} more files")
    return f"its {changed[0]} differs{more}"
