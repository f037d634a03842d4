"""The project that `rl init` writes: the other files of this folder."""

import os
from importlib.resources import files
from pathlib import Path

from rl_config import ConfigError

_FILES = ("config.yaml", "reward.py", "train.jsonl", "val.jsonl")


def write_starter(folder: Path) -> list[Path]:
    paths = [folder / name for name in _FILES]
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise ConfigError(f"{taken[0]} exists, so nothing was written. Name a new folder: rl init FOLDER")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with path.open("xb") as file:
                file.write((files(__name__) / path.name).read_bytes())
    except OSError as error:
        raise ConfigError(f"Can't write to {folder}: {error.strerror}.") from None
    return paths
