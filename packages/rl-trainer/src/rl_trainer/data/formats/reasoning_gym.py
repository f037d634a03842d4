"""reasoning-gym's tasks as a data source: `reasoning-gym:TASK[:train|:test][?setting=value&...]`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from rl_config import ConfigError
from rl_config.support.reasoning_gym import ENTRY_COLUMN, PREFIX, dumps, loads, require_reasoning_gym
from rl_trainer.data.formats.files import Records, numbered

_SOURCE = re.compile(rf"{PREFIX}(?P<task>\w+)(?::(?P<split>train|test))?(?:\?(?P<settings>\w+=[^&]*(?:&\w+=[^&]*)*))?")
# The library makes entry i from the seed plus i, so the seeds 0 and 1 would share all entries but one.
_SEEDS_APART = 10_000_000
_NO_SINGLE_ANSWER = "(any valid answer)"


def read_reasoning_gym(source: str, key: str) -> Records:
    """Without a split, `data.train` gets `train` and all else `test`."""
    if not (parts := _SOURCE.fullmatch(source)):
        raise ConfigError(f"{key}: write {source} as {PREFIX}TASK, or as {PREFIX}TASK:test?size=100&seed=1.")
    require_reasoning_gym(f"{key}: {source}")
    settings = _settings(parts["settings"], f"{key}: {source}")
    is_test = (parts["split"] or ("train" if key == "data.train" else "test")) == "test"
    settings["seed"] = (2 * settings.get("seed", 0) + is_test) * _SEEDS_APART
    return numbered(
        {
            "prompt": entry["question"],
            "answer": _NO_SINGLE_ANSWER if entry["answer"] in (None, "") else entry["answer"],
            "data_source": PREFIX + parts["task"],
            ENTRY_COLUMN: dumps({"settings": settings, "entry": entry}),
        }
        for entry in _entries(parts["task"], settings, f"{key}: {source}")
    )


def _settings(text: str | None, where: str) -> dict[str, Any]:
    settings = {}
    for name, _, value in (pair.partition("=") for pair in text.split("&")) if text else ():
        try:
            settings[name] = json.loads(json.dumps(yaml.safe_load(value), default=str))
        except yaml.YAMLError:
            raise ConfigError(f"{where}: the value of `{name}` isn't YAML. Put it in quotes.") from None
    # Some tasks hand their seed to numpy, which takes 32 bits.
    for name, least, most in (("seed", 0, 200), ("size", 1, _SEEDS_APART)):
        if type(value := settings.get(name, least)) is not int or not least <= value <= most:
            raise ConfigError(f"{where}: `{name}` must be a whole number from {least} to {most:,}.")
    return settings


def _entries(task: str, settings: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """From a process of their own. Some tasks depend on the order of a set, and some seed the global generators."""
    done = subprocess.run(
        [sys.executable, "-P", str(Path(__file__).with_name("reasoning_gym_entries.py"))],
        input=json.dumps([task, settings]),
        env=os.environ | {"PYTHONHASHSEED": "0"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"its process ended with {done.returncode}"
        raise ConfigError(f"{where}: {reason}")
    return list(map(loads, done.stdout.splitlines()))
