"""What makes two runs the same run, so that one may resume the other."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rl_config import Config
from rl_trainer.data import Example
from rl_trainer.data.cache import checksum
from rl_trainer.task import Reward

# These decide speed, memory, length and bookkeeping, not what a step learns. Data is compared by its content.
_LAYOUT = (
    "backend devices max_tokens_per_micro_batch micro_batch_size offload_optimizer offload_weights options parallel"
)
MAY_CHANGE = (
    *(f"{role}.{name}" for role in ("actor", "critic") for name in _LAYOUT.split()),
    "algorithm.resample_rounds",
    "critic.model.dtype",
    "critic.model.trust_remote_code",
    "cluster",
    "data.train",
    "data.val",
    "model.dtype",
    "model.trust_remote_code",
    "reward.timeout_seconds",
    "reward.workers",
    "rollout.api_key_env",
    "rollout.backend",
    "rollout.devices",
    "rollout.max_restarts",
    "rollout.memory_fraction",
    "rollout.options",
    "rollout.parallel",
    "rollout.timeout_seconds",
    "rollout.tool_timeout_seconds",
    "rollout.urls",
    "trainer.eval_every",
    "trainer.keep_best",
    "trainer.keep_checkpoints",
    "trainer.loggers",
    "trainer.max_restarts",
    "trainer.output_dir",
    "trainer.save_every",
    "trainer.save_every_minutes",
    "trainer.steps",
)


def contents(train: Sequence[Example], val: Sequence[Example], callables: Sequence[Reward]) -> dict[str, str]:
    """The part of a run's identity that its config doesn't show."""
    pairs = [reward if isinstance(reward, tuple) else (reward, 1.0) for reward in callables]
    names = [f"{getattr(function, '__name__', type(function).__name__)} x {weight:g}" for function, weight in pairs]
    return {"data.train": _digest(train), "data.val": _digest(val), "rewards": ", ".join(names) or "no callables"}


def differences(
    saved: Config, saved_contents: Mapping[str, str], new: Config, new_contents: Mapping[str, str]
) -> list[str]:
    old, now = {**_settings(saved), **saved_contents}, {**_settings(new), **new_contents}
    return [f"{key} is {now.get(key)}, but was {old.get(key)}" for key in now | old if now.get(key) != old.get(key)]


def _digest(examples: Sequence[Example]) -> str:
    rows = (sorted(example.row.items(), key=lambda item: str(item[0])) for example in examples)
    return f"{len(examples)} rows with checksum {checksum(rows)[:16]}"


def _settings(config: Config) -> dict[str, Any]:
    tree = dataclasses.asdict(config)
    # A project may move, and a reward may be mended, so only the name of its file counts.
    for function in tree["reward"]["functions"]:
        function["name"] = PurePath(function["name"]).name
    rollout, algorithm = tree["rollout"], tree["algorithm"]
    rollout["tools"] = [PurePath(tool).name for tool in rollout["tools"]]
    for section, key in (rollout, "agent"), (rollout, "environment"), (algorithm, "advantage"), (algorithm, "loss"):
        section[key] = section[key] and PurePath(section[key]).name
    for kind, kept in ("models", ("path", "weight", "label", "judge")), ("services", ("weight", "judge", "model")):
        tree["reward"][kind] = [{key: source[key] for key in kept} for source in tree["reward"][kind]]
    return dict(flatten(tree, without=MAY_CHANGE))


def flatten_config(config: Config) -> dict[str, Any]:
    return dict(flatten(dataclasses.asdict(config)))


def flatten(tree: Mapping[str, Any], prefix: str = "", without: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := f"{prefix}{name}") not in without:
            yield from flatten(value, f"{key}.", without) if isinstance(value, dict) else [(key, value)]
