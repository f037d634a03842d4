"""What makes two runs the same run, so that one may resume the other."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from rl_config import Config, ConfigError, lookup, named_sources, source_settings, source_weights, with_values
from rl_config.storage import is_unresolved, stored_tree
from rl_trainer.data import Example
from rl_trainer.data.cache import checksum
from rl_trainer.data.pools import ALL_ROWS, weighted_parts
from rl_trainer.data.written import WrittenExample
from rl_trainer.given import Given, name_of
from rl_trainer.run.files import flatten

# These decide speed, memory, length and bookkeeping, not what a step learns. Data and models are
# compared by their content.
_LAYOUT = (
    "backend devices max_tokens_per_micro_batch micro_batch_size offload_optimizer offload_weights options parallel"
)
MAY_CHANGE = (
    *(f"{role}.{name}" for role in ("actor", "critic") for name in _LAYOUT.split()),
    "algorithm.resample_rounds",
    "algorithm.teacher_trust_remote_code",
    "critic.model.chat_template",
    "critic.model.dtype",
    "critic.model.path",
    "critic.model.revision",
    "critic.model.trust_remote_code",
    "cluster",
    "data.encoding",
    "data.train",
    "data.val",
    "model.chat_template",
    "model.dtype",
    "model.path",
    "model.revision",
    "model.trust_remote_code",
    "reward.sandbox",
    "reward.timeout_seconds",
    "reward.workers",
    "rollout.api_key_env",
    "rollout.backend",
    "rollout.devices",
    "rollout.max_concurrent_episodes",
    "rollout.max_restarts",
    "rollout.memory_fraction",
    "rollout.options",
    "rollout.parallel",
    "rollout.sandbox",
    "rollout.timeout_seconds",
    "rollout.tool_timeout_seconds",
    "rollout.urls",
    "trainer.eval_every",
    "trainer.keep_best",
    "trainer.keep_checkpoints",
    "trainer.loggers",
    "trainer.max_restarts",
    "trainer.output_dir",
    "trainer.resume_from",
    "trainer.save_every",
    "trainer.save_every_minutes",
    "trainer.steps",
)
# A resume that doesn't name these has the run's own, since the defaults would delete checkpoints.
RETENTION = ("trainer.keep_best", "trainer.keep_checkpoints")
_POOL = "data.train's source "
TOOLS = "tools in data.train"
"""The key of `contents` that a run has if its rows for SFT or DPO use tools. Its exported template must write them."""


def contents(
    train: Sequence[Example], val: Sequence[Example], given: Given, template: str | None = None
) -> dict[str, str]:
    """The part of a run's identity that its config doesn't show."""
    pairs = [reward if isinstance(reward, tuple) else (reward, 1.0) for reward in given.rewards]
    names = [f"{name_of(function)} x {weight:g}" for function, weight in pairs]
    found = {"data.train": _digest(train), "data.val": _digest(val), "rewards": ", ".join(names) or "no callables"}
    if any(isinstance(example, WrittenExample) and example.uses_tools for example in train):
        found[TOOLS] = "some"
    if template:
        try:
            found["model.chat_template"] = (
                f"a file with checksum {checksum(Path(template).read_bytes().splitlines())[:16]}"
            )
        except OSError as error:
            raise ConfigError(f"model.chat_template: can't read {template}: {error.strerror}.") from None
    return found


def source_contents(config: Config, train: Sequence[Example], val: Sequence[Example]) -> dict[str, str]:
    """What named sources add to `contents`: which rows each has, and for those with weights a checksum of their own."""
    found = {_POOL + name: _digest(part) for name, part in weighted_parts(config, train).items()}
    for split, examples in ("train", train), ("val", val):
        if named_sources(config, split):
            counts = Counter(example.source_name for example in examples)
            found[f"the rows of each source in data.{split}"] = ", ".join(f"{n}: {rows}" for n, rows in counts.items())
    return found


def pool_checksums(contents: Mapping[str, str]) -> dict[str, str | None]:
    """Those of the rows that have a place of their own in a checkpoint, by the name of that place."""
    pools = {key.removeprefix(_POOL): value for key, value in contents.items() if key.startswith(_POOL)}
    return {**pools} or {ALL_ROWS: contents.get("data.train")}


def replay_contents(first_batch: Path) -> dict[str, str]:
    with first_batch.open("rb") as file:
        # The header's entries come in any order.
        file.seek(min(8 + int.from_bytes(file.read(8), "little"), first_batch.stat().st_size))
        return {"trainer.replay": f"batches with checksum {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"}


def inherited(config: Config, saved: Config) -> Config:
    """`config` with what a resume takes from the run unless it is given again."""
    defaults, values = Config(), {}
    for key in RETENTION:
        if key not in config.given and lookup(config, key) == lookup(defaults, key):
            values[key] = lookup(saved, key)
    if config.model.path == saved.model.path and not config.model.revision:
        values["model.revision"] = saved.model.revision
    if not config.trainer.resume_from:
        values["trainer.resume_from"] = saved.trainer.resume_from
    return with_values(config, values)


def differences(
    saved: Config, saved_contents: Mapping[str, str], new: Config, new_contents: Mapping[str, str]
) -> list[str]:
    if "trainer.replay" not in saved_contents:
        new_contents = {key: value for key, value in new_contents.items() if key != "trainer.replay"}
    old, now = {**_settings(saved), **saved_contents}, {**_settings(new), **new_contents}
    # A secret isn't stored, and may be rotated.
    secret = [key.removesuffix(".*") for key, value in [*old.items(), *now.items()] if _holds_secret(key, value)]
    changed = [key for key in now | old if now.get(key) != old.get(key)]
    return [
        _difference(key, now.get(key), old.get(key))
        for key in changed
        if not any(f"{key}.".startswith(f"{hidden}.") for hidden in secret)
    ]


def flatten_config(config: Config) -> dict[str, Any]:
    """Without secrets."""
    return {key: str(value) if isinstance(value, str) else value for key, value in flatten(stored_tree(config))}


def _holds_secret(key: str, value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(is_unresolved(item) and ("kwargs" in key or "oc.env" in item) for item in items)


def _difference(key: str, now: Any, old: Any) -> str:
    if ".kwargs." in key and any(len(str(value)) >= 12 for value in (now, old)):
        return f"{key} differs"  # It may be a key that nothing marks as one.
    return f"{key} is {now}, but was {old}"


def _digest(examples: Sequence[Example]) -> str:
    rows = (sorted(example.row.items(), key=lambda item: str(item[0])) for example in examples)
    return f"{len(examples)} rows with checksum {checksum(rows)[:16]}"


def _settings(config: Config) -> dict[str, Any]:
    tree = stored_tree(config)
    # A project may move, so only the name of a file counts here.
    for function in tree["reward"]["functions"]:
        function["name"] = PurePath(function["name"]).name
    rollout, algorithm = tree["rollout"], tree["algorithm"]
    rollout["tools"] = [PurePath(tool).name for tool in rollout["tools"]]
    files = (rollout, "agent"), (rollout, "environment"), (algorithm, "advantage"), (algorithm, "loss")
    for section, key in (*files, (tree["trainer"], "replay"), (tree["data"], "curriculum")):
        section[key] = section[key] and PurePath(section[key]).name
    algorithm["teacher"] = "set" if algorithm["teacher"] else None
    for kind, kept in ("models", ("label", "judge")), ("services", ("judge", "model")):
        tree["reward"][kind] = [{key: one[key] for key in ("weight", "sources", *kept)} for one in tree["reward"][kind]]
    return dict(flatten(tree, without=MAY_CHANGE)) | _source_settings(tree, config)


def _source_settings(tree: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Those of the named sources, without their paths. `tree` is the config without secrets."""
    found: dict[str, Any] = {
        f"the weight of the source {name}": weight for name, weight in source_weights(config).items()
    }
    for split in ("train", "val"):
        for name, entry in zip(named_sources(config, split), tree["data"][split], strict=False):
            for key in source_settings(config).get(name, {}):
                value = entry[key] if isinstance(entry, dict) else None
                if key == "tools" and value:
                    value = [PurePath(tool).name for tool in value]
                elif key in ("environment", "agent") and value:
                    value = PurePath(value).name
                if value not in (None, []):
                    found[f"{key} of the source {name}"] = value
    return found
