"""Writes and reads the checkpoints of a session. A checkpoint is the run as it was at the end of a step."""

import json
from pathlib import Path
from typing import Any

from rl_trainer.data.order import Cursor
from rl_trainer.errors import LoopError
from rl_trainer.run.folder import RunFolder
from rl_trainer.run.phases import phase
from rl_trainer.run.starting_point import CURSOR_FILE, STATE_FILE
from rl_trainer.runtime.roles import Roles


class Saver:
    """The loop's state and the place in the data are noted at each step's end, since a failed step may change them.

    Attributes:
        step: The last finished step.
        weights_changed: Whether an optimizer has moved since then, so that this step can't be saved any more.
    """

    def __init__(self, folder: RunFolder, roles: Roles, cursor: Cursor) -> None:
        self._folder, self._roles, self._cursor = folder, roles, cursor
        self.state: dict[str, Any] = json.loads(json.dumps(folder.start.state))
        self.note_end_of(folder.start.step)

    def load(self) -> None:
        """Gives the models the weights of the checkpoint that the run starts from, if there is one."""
        start = self._folder.start
        if start.checkpoint and self._roles.engines:
            self._roles.load(start.checkpoint, start.step)

    def note_end_of(self, step: int) -> None:
        _check_state(self.state, "session.state")
        self._files = {STATE_FILE: json.dumps(self.state), CURSOR_FILE: json.dumps(self._cursor.state())}
        self.step, self.weights_changed = step, False

    def save(self, *, prune: bool) -> None:
        """Saves the last finished step, unless it is saved already."""
        assert not self.weights_changed

        def write(checkpoint: Path) -> None:
            self._roles.save(checkpoint)
            for name, text in self._files.items():
                (checkpoint / name).write_text(text)

        with phase("saving"):
            self._folder.save_checkpoint(self.step, write, prune=prune)


def _check_state(value: object, place: str) -> None:
    """Refuses what would come back from JSON as something else, and so make a resumed run differ."""
    if type(value) is dict:
        for key, item in value.items():
            if not isinstance(key, str):
                raise LoopError(
                    f"{place} has the key {key!r}, but a checkpoint holds only text keys. Use str({key!r})."
                )
            _check_state(item, f"{place}[{key!r}]")
    elif type(value) is list:
        for index, item in enumerate(value):
            _check_state(item, f"{place}[{index}]")
    elif not (value is None or isinstance(value, str | int | float)):
        raise LoopError(
            f"{place} is a {type(value).__name__}, but a checkpoint holds only plain dicts, lists, texts, numbers and "
            "None. Convert it, as with `list(...)` or `.tolist()`."
        )
