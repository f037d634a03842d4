"""Puts an export in its place, whole or not at all, and keeps what the user has there."""

import filecmp
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from rl_trainer.data.vocabulary import Vocabulary
from rl_trainer.errors import TrainingError
from rl_trainer.export import card
from rl_trainer.export.prompting import write_as_trained
from rl_trainer.run.files import write_folder
from rl_trainer.run.identity import TOOLS

log = logging.getLogger(__name__)

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-[0-9]*-of-[0-9]*.safetensors",
    "adapter/adapter_config.json",
    "adapter/adapter_model.safetensors",
)


@dataclass(frozen=True)
class Export:
    folder: Path
    files: tuple[str, ...]
    """The model's own, by their paths in the folder. The user's other files there are not among them."""


def is_weight_file(name: str) -> bool:
    """Whether a reader would take this file of an earlier export for a part of the new one."""
    return any(fnmatch(name, pattern) for pattern in _WEIGHT_FILES)


def files_in(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()))


def save_model(vocabulary: Vocabulary, run: Path, step: int, write_weights: Callable[[Path], None]) -> None:
    """Writes the run's `model` folder. `write_weights` is an engine's `export`."""
    write_export(vocabulary, run, step, write_weights, run / "model")


def write_export(
    vocabulary: Vocabulary, run: Path, step: int, write_weights: Callable[[Path], None], target: Path
) -> Export:
    """A link at `target` stays, and the export goes where it points."""
    from rl_engines import WeightsNotFinite

    place, files = target.resolve(), list[str]()

    def write(draft: Path) -> None:
        write_weights(draft)
        write_as_trained(vocabulary, draft, TOOLS in json.loads((run / "run.json").read_text())["contents"])
        card.write_card(vocabulary.config, run, step, draft)
        files.extend(files_in(draft))
        if card.is_the_users(place / card.NAME):
            (draft / card.NAME).unlink()
            log.warning("%s is yours, so it stays as it is, and isn't updated for step %d.", target / card.NAME, step)
        if place.is_dir():
            _keep_others(place, draft, place)

    try:
        write_folder(place, write)
    except Exception as error:
        # A worker's error comes as the cause of another.
        if found := [cause for cause in (error, error.__cause__) if isinstance(cause, WeightsNotFinite)]:
            raise TrainingError(f"The run diverged by step {step}: {found[0]}") from error
        raise
    return Export(target, tuple(files))


def _keep_others(old: Path, new: Path, root: Path) -> None:
    """Gives `new` each file and link of `old` but the weights and our card. `old` stays whole.

    One that differs from its successor may have been edited, so it is kept under another name.
    """
    for entry in old.iterdir():
        target, name = new / entry.name, entry.relative_to(root).as_posix()
        if entry.is_dir() and not entry.is_symlink():
            if not target.exists():
                target.mkdir()
            _keep_others(entry, target, root)
        elif is_weight_file(name):
            continue
        elif not os.path.lexists(target):
            _link(entry, target)
        elif name != card.NAME and not (entry.is_file() and filecmp.cmp(entry, target, shallow=False)):
            spares = (entry.with_name(f"{entry.name}.old{number}") for number in itertools.count(1))
            spare = next(path for path in spares if not os.path.lexists(path))
            _link(entry, new / spare.name)
            log.warning("%s differs from the new export's, and is kept as %s.", entry, spare.name)


def _link(entry: Path, target: Path) -> None:
    if entry.is_symlink():
        target.symlink_to(entry.readlink())
        return
    try:
        target.hardlink_to(entry)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(entry, target)
