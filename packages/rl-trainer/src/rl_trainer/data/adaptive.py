"""The curriculum `adaptive`."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any

from rl_config import ConfigError
from rl_trainer.data.epochs import Epochs
from rl_trainer.rounding import differ

# A prompt that passes one time in ten has no pass in 43% of its groups of 8, and in four running only 3% of the time.
_FAILED_GROUPS_TO_LEAVE = 4
# An unsolved prompt may come within reach, which is likelier than that a solved one is forgotten.
_UNSOLVED_OVER_SOLVED = 24
# Drilling a few prompts pulls the model's answers to all others along, so that it forgets some and loses its chance at
# others. So no prompt is repeated until those with signal can fill so many steps, or none is new.
_STEPS_TO_FILL = 2
# For the same reason repeats are spaced. Once no prompt is new, the spacing takes at most this share of the draws.
_STEPS_BETWEEN_REPEATS, _MOST_FOR_SPACING = 3, 1 / 3
# The share of new prompts with signal is a mean over about so many.
_MEMORY = 100
_NUMBERS = ("passed", "tried", "signal_rate", "best", "exploring_credit", "solved_credit")


class Adaptive:
    """Spends samples on prompts whose groups differ in reward, and comes back to the others now and then.

    A prompt that has been drawn is in one of three queues, each taken in turn from its front. `learning` has those
    whose rewards differ, `solved` those whose samples all got the best reward so far, and `unsolved` the rest. A step
    costs the same however many prompts there are.
    """

    def __init__(self, rows: Sequence[Any], seed: int, shuffle: bool, explore: float = 0.2) -> None:
        if isinstance(explore, bool) or not isinstance(explore, int | float) or not 0 < explore <= 1:
            raise ConfigError(f"data.curriculum_kwargs.explore must be above 0 and at most 1, not {explore!r}.")
        self._size, self._explore, self._order = len(rows), explore, Epochs(len(rows), seed, shuffle)
        # The value of a row is the number of its last groups whose rewards were all equal.
        self._queues = {name: OrderedDict[int, int]() for name in ("learning", "unsolved", "solved")}
        self._passed = 0  # How far the first pass through the rows has come.
        self._tried, self._signal_rate = 0, 0.0
        self._best: float | None = None
        self._exploring_credit = self._solved_credit = 0.0

    def choose(self, step: int, count: int) -> list[int]:
        learning, chosen, copies = self._queues["learning"], [], Counter[int]()
        for _ in range(count):
            self._exploring_credit += self._exploring_share(count)
            # A second group of one prompt is worth more than a group that was flat, but less than a new prompt.
            most = 1 if self._unseen() else 2
            if learning and self._exploring_credit < 1 and copies[next(iter(learning))] < most:
                row = _rotate(learning)
            else:
                self._exploring_credit = max(self._exploring_credit - 1, 0)
                row = self._new_row() if self._unseen() else self._row_to_revisit(copies)
            chosen.append(row)
            copies[row] += 1
        return chosen

    def update(self, step: int, indices: Sequence[int], rewards: Sequence[Sequence[float]]) -> None:
        best = max(itertools.chain(*rewards, [] if self._best is None else [self._best]))
        if self._best is not None and differ([self._best, best]):
            # What passed for solved, as zeros do until a sample is right, has fallen short.
            self._queues["unsolved"].update(self._queues["solved"])
            self._queues["solved"].clear()
        self._best = best
        for row, group in zip(indices, rewards, strict=True):
            if len(group) > 1:
                self._file(row, has_signal=differ(group), is_best=not differ([group[0], best]))

    def metrics(self) -> dict[str, float]:
        """The share of the prompts in each queue, and in none."""
        counts = {name: len(queue) for name, queue in self._queues.items()} | {"unseen": self._unseen()}
        return {name: count / self._size for name, count in counts.items()}

    def state_dict(self) -> dict[str, Any]:
        queues = {name: {"rows": list(queue), "flat": list(queue.values())} for name, queue in self._queues.items()}
        return queues | {name: getattr(self, f"_{name}") for name in _NUMBERS}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._queues:
            self._queues[name] = OrderedDict(zip(state[name]["rows"], state[name]["flat"], strict=True))
        for name in _NUMBERS:
            setattr(self, f"_{name}", state[name])

    def _unseen(self) -> int:
        return self._size - sum(map(len, self._queues.values()))

    def _exploring_share(self, count: int) -> float:
        """The share of the draws that go to prompts outside `learning`."""
        learning = len(self._queues["learning"])
        spacing = 1 - learning / _STEPS_BETWEEN_REPEATS / count
        if not self._unseen():
            return max(self._explore * (1 - learning / self._size), min(spacing, _MOST_FOR_SPACING))
        if learning < _STEPS_TO_FILL * count:
            return 1
        # Where new prompts mostly give signal, repeating old ones would only cost variety.
        return max(self._explore, self._signal_rate, spacing)

    def _new_row(self) -> int:
        """The next of the first pass. It counts as unsolved until it has a result, which may never come."""
        while self._queue_of(row := self._order.row_at(self._passed)) is not None:
            self._passed += 1
        self._queues["unsolved"][row] = 0
        return row

    def _row_to_revisit(self, copies: Counter[int]) -> int:
        """An unsolved or solved one. It is one that the step has already only if there is no other."""
        learning, unsolved, solved = self._queues.values()
        if solved:
            self._solved_credit += len(solved) / (len(solved) + _UNSOLVED_OVER_SOLVED * len(unsolved))
        queues = [unsolved, solved, learning]
        if self._solved_credit >= 1:
            queues, self._solved_credit = [solved, unsolved, learning], self._solved_credit - 1
        return _rotate(min(filter(None, queues), key=lambda queue: copies[next(iter(queue))]))

    def _file(self, row: int, *, has_signal: bool, is_best: bool) -> None:
        """Moves a row to the queue that its group's rewards call for."""
        learning, source = self._queues["learning"], self._queue_of(row)
        if source is not learning:
            self._tried += 1
            self._signal_rate += (has_signal - self._signal_rate) / min(self._tried, _MEMORY)
        flat = 0 if has_signal else 1 + (source[row] if source is not None else 0)
        target = self._queues["solved" if is_best else "unsolved"]
        if has_signal or (source is learning and not is_best and flat < _FAILED_GROUPS_TO_LEAVE):
            target = learning
        if source is not None and source is not target:
            del source[row]
        target[row] = flat

    def _queue_of(self, row: int) -> OrderedDict[int, int] | None:
        return next((queue for queue in self._queues.values() if row in queue), None)


def _rotate(queue: OrderedDict[int, int]) -> int:
    """The row at the front, which goes to the back."""
    row = next(iter(queue))
    queue.move_to_end(row)
    return row
