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
from rl_trainer.state import state_fault


class Saver:
    """The loop's state is noted at each step's end, since a failed step may change it.

    Attributes:
        step: The last finished step.
        weights_changed: Whether an optimizer has moved since then, so that this step can't be saved any more.
    """

    def __init__(self, folder: RunFolder, roles: Roles, cursor: Cursor) -> None:
        self._folder, self._roles, self._cursor = folder, roles, cursor
        self.state: dict[str, Any] = json.loads(json.dumps(folder.start.state))
        self.note_end_of(folder.start.step)

    @property
    def can_save(self) -> bool:
        """Whether the weights and the place in the data are still those of the last finished step."""
        return not self.weights_changed and self._cursor.is_whole

    def load(self) -> None:
        """Gives the models the weights of the checkpoint that the run starts from, if there is one."""
        start = self._folder.start
        if start.checkpoint and self._roles.engines:
            self._roles.load(start.checkpoint, start.step)

    def note_end_of(self, step: int) -> None:
        if fault := state_fault(self.state, "session.state"):
            raise LoopError(fault)
        self._noted_state = json.dumps(self.state)
        self.step, self.weights_changed = step, False
        self._cursor.finish(step)

    def save(self, *, prune: bool) -> None:
        """Saves the last finished step, unless it is saved already."""
        assert self.can_save

        def write(checkpoint: Path) -> None:
            (checkpoint / STATE_FILE).write_text(self._noted_state)
            (checkpoint / CURSOR_FILE).write_text(json.dumps(self._cursor.state()))
            self._roles.save(checkpoint)

        with phase("saving"):
            self._folder.save_checkpoint(self.step, write, self._roles.checksums, prune=prune)
