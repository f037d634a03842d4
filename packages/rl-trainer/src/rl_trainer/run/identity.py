"""What makes two runs the same run, so that one may resume the other."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rl_config import Config
from rl_trainer.data import Example
from rl_trainer.task import Reward

# These decide speed, memory, length and bookkeeping, not what a step learns. Data is compared by its content.
_LAYOUT = (
    "backend devices max_tokens_per_micro_batch micro_batch_size offload_optimizer offload_weights options parallel"
)
MAY_CHANGE = (
    *(f"{role}.{name}" for role in ("actor", "critic") for name in _LAYOUT.split()),
    "critic.model.dtype",
    "critic.model.trust_remote_code",
    "cluster",
    "data.train",
    "data.val",
    "model.dtype",
    "model.trust_remote_code",
    "reward.timeout_seconds",
    "reward.workers",
    "rollout.backend",
    "rollout.devices",
    "rollout.memory_fraction",
    "rollout.options",
    "rollout.parallel",
    "trainer.eval_every",
    "trainer.keep_checkpoints",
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
    digest = hashlib.sha256()
    for example in examples:
        # Other objects' text may hold an address, which differs each time.
        row = sorted(
            (str(name), json.dumps(value, default=_kind, skipkeys=True)) for name, value in example.row.items()
        )
        digest.update(json.dumps(row).encode())
    return f"{len(examples)} rows with checksum {digest.hexdigest()[:16]}"


def _kind(value: object) -> str:
    text = str(value)
    return type(value).__name__ if " at 0x" in text or isinstance(value, set | frozenset) else text


def _settings(config: Config) -> dict[str, Any]:
    tree = dataclasses.asdict(config)
    # A project may move, and a reward may be mended, so only the name of its file counts.
    for function in tree["reward"]["functions"]:
        function["name"] = PurePath(function["name"]).name
    return dict(_flatten(tree, ""))


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if (key := prefix + name) not in MAY_CHANGE:
            yield from _flatten(value, f"{key}.") if isinstance(value, dict) else [(key, value)]
