"""Which weights a chat loads, and which of a run's settings it takes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, is_hub_model, load_config
from rl_config.storage import escape, read_file
from rl_trainer.run.checkpoints import Checkpoints, run_of

_FILTERS = ("rollout.top_p", "rollout.top_k", "rollout.min_p")
# The run's template is not among them, since its exports have it already.
_FROM_RUN = (
    "model.dtype",
    "data.system_prompt",
    "data.chat_template",
    "data.chat_template_kwargs",
    "rollout.max_new_tokens",
    "rollout.stop",
    *_FILTERS,
    "trainer.eval_temperature",
)
_OVERRIDES = (
    *_FROM_RUN,
    "model.chat_template",
    "model.revision",
    "model.trust_remote_code",
    "rollout.temperature",
    "rollout.memory_fraction",
    "trainer.seed",
    "cluster.device",
)


@dataclass(frozen=True)
class ChatSettings:
    config: Config
    """Its `trainer.eval_temperature` is the chat's temperature."""
    run: Path | None
    """The run folder that the model belongs to."""
    episode_keys: list[str]
    """The settings of tools, environments and agents that the run or its sources had, and a chat lacks."""


def chat_settings(source: str, overrides: Sequence[str]) -> ChatSettings:
    """`source` is a hub id, or a folder: of a model, an adapter, a run or a checkpoint."""
    keys = [_checked_key(override) for override in overrides]
    run, stored = None, {}
    if not is_hub_model(source, Path()):
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if not path.is_dir():
            raise ConfigError(f"{path} is not a folder. Name a run folder, a model folder or a hub id.")
        if run := _run_around(path):
            stored = read_file(run / "config.yaml")
        source = str(_weights_of(run, stored) if path == run else path)

    tree: dict[str, Any] = {"model": {"path": escape(source)}}
    for key in _FROM_RUN:
        section, name = key.split(".")
        if name in stored.get(section, {}):
            tree.setdefault(section, {})[name] = stored[section][name]
    config = _load(tree, overrides)
    # A checkpoint becomes a model folder there, for as long as it takes to load.
    config.trainer.output_dir = str(run) if run and os.access(run, os.W_OK) else None

    if stored.get("model", {}).get("trust_remote_code") and not config.model.trust_remote_code:
        raise ConfigError(f"{run} let its model's own code run. If you trust it, add model.trust_remote_code=true.")
    if not config.trainer.eval_temperature and (unused := [key for key in keys if key in _FILTERS]):
        raise ConfigError(f"{unused[0]} has no effect on greedy replies. Add rollout.temperature=1, say.")
    rollout = stored.get("rollout", {})
    episode_keys = [f"rollout.{name}" for name in ("tools", "environment", "agent") if rollout.get(name)]
    for index, entry in enumerate(stored.get("data", {}).get("train", [])):
        names = ("tools", "environment", "agent") if isinstance(entry, dict) else ()
        episode_keys += [f"data.train.{index}.{name}" for name in names if entry.get(name)]
    return ChatSettings(config, run, episode_keys)


def _checked_key(override: str) -> str:
    key = override.partition("=")[0].strip()
    if "=" in override and not any(re.match(rf"{re.escape(allowed)}($|[.\[])", key) for allowed in _OVERRIDES):
        close = [allowed for allowed in _OVERRIDES if allowed.endswith(f".{key.lstrip('-').replace('-', '_')}")]
        hint = f"Did you mean {' or '.join(close)}?" if close else f"It takes: {', '.join(sorted(_OVERRIDES))}."
        raise ConfigError(f"rl chat has no use for {key}. {hint}")
    return key


def _load(tree: dict[str, Any], overrides: Sequence[str]) -> Config:
    """In a chat, `rollout.temperature` sets validation's temperature, which unlike training's may be 0."""
    renamed = [re.sub(r"^\s*rollout\.temperature\s*=", "trainer.eval_temperature=", text) for text in overrides]
    try:
        return load_config(tree, renamed)
    except ConfigError as error:
        if renamed == list(overrides):
            raise
        raise ConfigError(str(error).replace("trainer.eval_temperature", "rollout.temperature")) from None


def _run_around(path: Path) -> Path | None:
    """The run folder that `path` is, or holds as a checkpoint, as its model or as an export."""
    if found := run_of(path):
        return found[0]
    if path.name == "adapter":
        path = path.parent
    if path.name == "model":
        run = path.parent
    elif path.parent.name == "exports":
        run = path.parents[1]
    else:
        return None
    return run if (run / "run.json").is_file() else None


def _weights_of(run: Path, stored: dict[str, Any]) -> Path:
    """A finished run's model, or else the last whole checkpoint. `model` may be from before the run was extended."""
    trainer, checkpoints = stored.get("trainer", {}), Checkpoints(run / "checkpoints")
    if trainer.get("mode") == "rollout_only":
        raise ConfigError(f"{run} has trainer.mode=rollout_only, so it trained no model.")
    steps = checkpoints.steps()
    if (run / "model" / "config.json").is_file() and (not steps or steps[-1] == trainer.get("steps")):
        return run / "model"
    if not steps:
        raise ConfigError(f"{run} has no model or checkpoint yet.")
    return checkpoints.path(checkpoints.last_whole())
