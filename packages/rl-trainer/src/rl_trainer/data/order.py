"""Which rows a step trains on."""

import functools
import random
from collections.abc import Mapping
from typing import Any

from rl_config import Config


class Cursor:
    """The place in a data set of `count` rows. Epochs follow each other without a gap, even within a step.

    Steps may take their rows ahead of time. Those of unfinished steps are taken again after a resume.
    """

    def __init__(self, config: Config, count: int, state: Mapping[str, Any]) -> None:
        self._config, self._count = config, count
        self._position: int = state.get("position", 0)
        self._starts: dict[int, int] = {}

    def take(self, step: int) -> list[int]:
        """The indices of the step's rows. Asked again, it gives the same."""
        config, size = self._config, self._config.trainer.prompts_per_step
        if step not in self._starts:
            self._starts[step] = self._position
            self._position += size
        places = [divmod(place, self._count) for place in range(self._starts[step], self._starts[step] + size)]
        if not config.data.shuffle:
            return [index for _, index in places]
        return [_shuffled(self._count, config.trainer.seed, epoch)[index] for epoch, index in places]

    def spares(self, step: int, drawn: int, wanted: int) -> list[int]:
        """Rows to replace groups without signal. They are drawn at random, so that the cursor doesn't move."""
        return random.Random(f"{self._config.trainer.seed} spare {step} {drawn}").choices(range(self._count), k=wanted)

    def epoch(self, step: int) -> float:
        """The passes over the data that come before this step."""
        return self._starts.get(step, self._position) / self._count if self._count else 0.0

    def finish(self, step: int) -> None:
        self._starts.pop(step, None)

    def state(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"position": min(self._starts.values(), default=self._position)}


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
