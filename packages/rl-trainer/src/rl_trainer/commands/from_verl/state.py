"""A conversion under way: verl's settings, ours so far, and what the user is to be told."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_config import Config, is_hub_model
from rl_config.storage import to_tree
from rl_trainer.commands.from_verl import tables
from rl_trainer.commands.from_verl.arguments import read_arguments
from rl_trainer.commands.from_verl.tables import Key


class Conversion:
    def __init__(self, arguments: Sequence[str]) -> None:
        read = read_arguments(arguments)
        self.given, self._refused = read.settings, read.unread
        self.ours: dict[str, Any] = {}
        self.notes = read.notes
        self.defaults: list[str] = []
        self._read: set[str] = set()

    @property
    def has_critic(self) -> bool:
        return self.ours.get("algorithm.name") == "ppo"

    def get(self, key: str, default: Any = None, *, say: bool = False) -> Any:
        """verl's value, which must be of its default's kind. `say` reports that the default was used."""
        self._read.add(key)
        if key in self.given and (value := self.given[key].value) is not None:
            if default is None or (isinstance(value, int | float) == isinstance(default, int | float)):
                return value
            self.refuse(key, f"it should be a value like {default}")
        if say:
            self.defaults.append(f"{key}={default}")
        return default

    def refuse(self, key: str, reason: str) -> None:
        self._read.add(key)
        self._refused += [(self.given[key].written, reason)] if key in self.given else []

    def was_refused(self, ending: str) -> bool:
        """Whether a key that ends like this was given with a value that can't be used."""
        return any(written.partition("=")[0].endswith(ending) for written, _ in self._refused)

    def under(self, prefix: str) -> dict[str, Any]:
        """verl's values below a key, by the rest of their names."""
        return {key.removeprefix(prefix): self.get(key) for key in self.given if key.startswith(prefix)}

    def carry(self, table: Mapping[str, Key], role: str = "") -> None:
        for name, (ours, default, conversion) in table.items():
            key, ours = role + name, (role + ours).replace("actor.model.", "model.")
            differs = default is not None and default != self.setting(ours)
            if (value := self.get(key, default, say=differs)) is None or not (differs or key in self.given):
                continue
            try:
                if conversion:
                    value = conversion[value] if isinstance(conversion, dict) else conversion(value)
                self.ours[ours] = value
            except (KeyError, TypeError):
                known = f", only for {', '.join(conversion)}" if isinstance(conversion, dict) else ""
                self.refuse(key, f"{ours} has no match for it{known}. It stays {self.setting(ours)}")

    def setting(self, key: str) -> Any:
        """What one of our keys is so far."""
        if key in self.ours:
            return self.ours[key]
        if key.startswith("critic."):
            return self.setting(key.replace("critic.model.", "model.").replace("critic.", "actor."))
        node = to_tree(Config())
        for name in key.split("."):
            node = node[name]
        return node

    def count(self, key: str) -> int:
        """One of our sizes, to compute with. Loading the result reports one that is no size."""
        return value if isinstance(value := self.setting(key), int) and value > 0 else 1

    def left_out(self) -> list[tuple[str, str]]:
        def reason(key: str) -> str:
            if key.startswith("critic.") and not self.has_critic:
                return "this algorithm has no critic"
            if key.startswith("distillation.") and "algorithm.teacher" not in self.ours:
                return "the result has no teacher"
            return next(reason for pattern, reason in tables.REASONS.items() if re.search(pattern, key))

        unread = [(argument.written, reason(key)) for key, argument in self.given.items() if key not in self._read]
        return self._refused + unread


def absolute_path(path: object) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))


def model_path(path: object) -> str:
    return str(path) if is_hub_model(str(path), Path.cwd()) else absolute_path(path)
