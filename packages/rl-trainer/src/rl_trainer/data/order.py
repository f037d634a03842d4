"""Which rows a step trains on."""

import contextlib
import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from rl_config import Config
from rl_trainer.data.curriculum import Curriculum
from rl_trainer.data.epochs import Epochs
from rl_trainer.data.pools import Pool

Results = Sequence[tuple[int, list[float]]]
"""For each group of a step, the index of its row and its samples' rewards."""


class _Reader:
    """Draws from one pool. Its rows are counted from the pool's first.

    Attributes:
        position: How many rows it has given.
        credit: By how many rows it is behind its share.
        returned: Rows that its curriculum chose for steps that a checkpoint left unfinished. They are given first.
    """

    def __init__(self, config: Config, pool: Pool, state: Mapping[str, Any]) -> None:
        self.pool = pool
        self.position: int = state.get("position", 0)
        self.credit = Fraction(state.get("credit", 0))
        self.returned: deque[int] = deque()
        self.curriculum = Curriculum(config, pool) if config.data.curriculum else None
        self._epochs = Epochs(len(pool.examples), config.trainer.seed, config.data.shuffle)
        if self.curriculum and self.curriculum.load(state.get("curriculum")):
            self.returned.extend(state["in_flight"])

    def draw(self, step: int, count: int) -> list[int]:
        if not self.curriculum:
            rows = [self._epochs.row_at(place) for place in range(self.position, self.position + count)]
        else:
            rows = [self.returned.popleft() for _ in range(min(count, len(self.returned)))]
            if len(rows) < count:
                rows += self.curriculum.choose(step, count - len(rows))
        self.position += count
        return rows


@dataclass
class _Draw:
    """The rows of an unfinished step. Each list has an item for each reader."""

    positions: list[int]
    """As they were before it."""
    credits: list[Fraction]
    """As they were before it."""
    rows: list[list[int]] = field(default_factory=list)
    results: Results = ()


class Cursor:
    """The place in the data. Epochs follow each other without a gap, even within a step.

    Steps may take their rows ahead of time, and a curriculum learns a step's results only when that step is finished.
    So at any moment `state` is that of the last finished step, with the rows of the later ones to be taken again.

    Attributes:
        is_whole: False after a curriculum has raised, which may have left its state half changed.
    """

    def __init__(self, config: Config, pools: Sequence[Pool], state: Mapping[str, Any]) -> None:
        self._config, self.is_whole = config, True
        self._readers = [_Reader(config, pool, state.get(pool.name, {})) for pool in pools]
        self._count = sum(len(pool.examples) for pool in pools if pool.share)
        self._draws: dict[int, _Draw] = {}

    def take(self, step: int) -> list[int]:
        """The indices of the step's rows. Asked again, it gives the same."""
        if step not in self._draws:
            readers = self._readers
            draw = _Draw([reader.position for reader in readers], [reader.credit for reader in readers])
            with self._changing():
                draw.rows = [reader.draw(step, count) for reader, count in zip(readers, self._counts(), strict=True)]
                self._draws[step] = draw
        # Each source is spread evenly, so that the updates of one step get their shares too.
        spread = [
            ((place + 0.5) / len(rows), reader.pool.first + row)
            for reader, rows in zip(self._readers, self._draws[step].rows, strict=True)
            for place, row in enumerate(rows)
        ]
        return [index for _, index in sorted(spread)]

    def spares(self, step: int, drawn: int, wanted: int) -> list[int]:
        """Rows to replace groups without signal. They are drawn at random, so that the cursor doesn't move."""
        rng, pools = random.Random(f"{self._config.trainer.seed} spare {step} {drawn}"), [r.pool for r in self._readers]
        if len(pools) == 1:
            return rng.choices(pools[0].indices, k=wanted)
        return [rng.choice(pool.indices) for pool in rng.choices(pools, [pool.share for pool in pools], k=wanted)]

    def epoch(self, step: int) -> float:
        """The rows that come before this step, as a multiple of all rows."""
        positions = self._draws[step].positions if step in self._draws else [r.position for r in self._readers]
        return sum(positions) / self._count if self._count else 0.0

    def record(self, step: int, results: Results) -> None:
        """Keeps a step's results for the curricula, until it is finished."""
        self._draws[step].results = results

    def finish(self, step: int) -> None:
        if not (draw := self._draws.pop(step, None)):
            return
        for reader in self._readers:
            pool = reader.pool
            results = [(index - pool.first, rewards) for index, rewards in draw.results if index in pool.indices]
            if reader.curriculum and results:
                with self._changing():
                    reader.curriculum.update(step, results)

    def metrics(self) -> dict[str, float]:
        """Those of the curricula."""
        metrics: dict[str, float] = {}
        for reader in self._readers:
            metrics |= reader.curriculum.metrics() if reader.curriculum else {}
        return metrics

    def state(self) -> dict[str, Any]:
        """For a checkpoint, by the names of the pools."""
        assert self.is_whole
        draws, state = list(self._draws.values()), {}
        for number, reader in enumerate(self._readers):
            saved: dict[str, Any] = {
                "position": draws[0].positions[number] if draws else reader.position,
                "credit": str(draws[0].credits[number] if draws else reader.credit),
            }
            if reader.curriculum:
                saved["curriculum"] = reader.curriculum.state()
                saved["in_flight"] = [*(row for draw in draws for row in draw.rows[number]), *reader.returned]
            state[reader.pool.name] = saved
        return state

    def _counts(self) -> list[int]:
        """How many rows each reader gives to the next step: its share, rounded up for those furthest behind."""
        size = self._config.trainer.prompts_per_step
        quotas = [reader.pool.share * size for reader in self._readers]
        counts = [math.floor(quota) for quota in quotas]
        for reader, quota in zip(self._readers, quotas, strict=True):
            reader.credit += quota % 1
        inexact = [number for number, quota in enumerate(quotas) if quota % 1]
        for number in sorted(inexact, key=lambda number: -self._readers[number].credit)[: size - sum(counts)]:
            counts[number] += 1
            self._readers[number].credit -= 1
        return counts

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self.is_whole = False
        yield
        self.is_whole = True
