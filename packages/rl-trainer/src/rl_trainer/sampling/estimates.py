"""What `rl eval` adds to a validation: pass@k, intervals, and the paired difference between two models."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from statistics import fmean
from typing import Any, Self

from rl_trainer.data import Example
from rl_trainer.metrics import Metrics
from rl_trainer.rounding import differ
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.intervals import mean_interval, rate_difference_interval, rate_interval
from rl_trainer.sampling.metrics import VALIDATION_NAMES, by_source, further_values, validation_metrics

_ROW_NUMBERS = {"id", "idx", "index", "uid", "uuid"}

Column = list[list[float]]
"""For each row, the values of its samples."""


@dataclass(frozen=True)
class Scoring:
    """How episodes become scores. Each method takes each row's `samples` episodes one after another."""

    samples: int = 1
    pass_reward: float | None = None
    """None: the rewards say what passes."""
    has_passes: bool = True

    def passes(self, episode: Episode) -> bool:
        reward = episode.score.reward
        if reward is None or episode.score.failed:
            return False
        if self.pass_reward is None:
            return bool(episode.score.passed)
        return reward >= self.pass_reward or not differ([reward, self.pass_reward])

    def fitted_to(self, episodes: Sequence[Episode]) -> Self:
        """Without passes, if some answer was rated on a scale whose full marks aren't known."""
        is_known = self.pass_reward is not None or all(episode.score.passed is not None for episode in episodes)
        return replace(self, has_passes=is_known)

    def metrics(self, episodes: Sequence[Episode], dropped: int = 0, prefix: str = "val") -> Metrics:
        """Validation's metrics, with pass@k, the number of different problems, and the intervals."""
        metrics = validation_metrics(episodes, dropped, prefix)
        for source, members in by_source(episodes, prefix).items():
            keys = self._problem_keys(members)
            metrics[f"{source}/problems"] = len(set(keys))
            for name, column in self._columns(members).items():
                problems = _by_problem(keys, column)
                values = [value for row in column for value in row]
                # A bootstrap of values that are all 0, or all 1, would claim certainty.
                is_rate = name.startswith("pass@") or set(values) in ({0}, {1})
                low, high = rate_interval(problems) if is_rate else mean_interval(problems)
                metrics |= _estimate(f"{source}/{name}", fmean(values or [math.nan]), low, high)
        return metrics

    def differences(self, episodes: Sequence[Episode], others: Sequence[Episode]) -> Metrics:
        """The mean over rows of the first model's score minus the other's, on the rows that both have a value for."""
        shared = {id(e.prompt.example) for e in episodes} & {id(e.prompt.example) for e in others}
        first, second = (
            by_source([e for e in side if id(e.prompt.example) in shared], "difference") for side in (episodes, others)
        )
        metrics: Metrics = {}
        for source, members in first.items():
            keys = self._problem_keys(members)
            metrics[f"{source}/problems"] = len(set(keys))
            ours, theirs = self._columns(members), self._columns(second[source])
            for name in [name for name in ours if name in theirs]:
                pairs = list(zip(ours[name], theirs[name], strict=True))
                column = [[fmean(a) - fmean(b)] if a and b else [] for a, b in pairs]
                if not (problems := _by_problem(keys, column)):
                    continue
                is_rate = name.startswith("pass@") or all(value in (0, 1) for a, b in pairs for value in a + b)
                low, high = rate_difference_interval(problems) if is_rate else mean_interval(problems)
                metrics |= _estimate(f"{source}/{name}", fmean(row[0] for row in column if row), low, high)
        return metrics

    def _columns(self, episodes: Sequence[Episode]) -> dict[str, Column]:
        """The reward, the rewards' further numbers, and pass@k: for k the powers of 2 below `samples`, and that."""
        samples = self.samples
        values = {"reward": [e.score.reward for e in episodes], **further_values(episodes, VALIDATION_NAMES)}
        columns = {
            name: [[value for value in row if value is not None] for row in batched(column, samples)]
            for name, column in values.items()
        }
        if not self.has_passes:
            return columns
        misses = [samples - sum(map(self.passes, row)) for row in batched(episodes, samples)]
        for k in sorted({*(2**power for power in range(samples.bit_length())), samples}):
            # The unbiased estimator of Chen et al. (2021): the share of all choices of k samples that hold a pass.
            columns[f"pass@{k}"] = [[1 - math.comb(missed, k) / math.comb(samples, k)] for missed in misses]
        return columns

    def _problem_keys(self, episodes: Sequence[Episode]) -> list[str]:
        return [problem_key(episode.prompt.example) for episode in episodes[:: self.samples]]


def problem_key(example: Example) -> str:
    """Equal for rows that are one problem. Without a prompt and an answer, any column may set the problem."""
    if example.prompt and example.answer is not None:
        return repr([example.prompt, example.answer, example.row.get("pictures_checksum")])
    return repr(_without_row_numbers(example.row) if example.prompt else _by_name(example.row))


def _by_name(row: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    return sorted(((str(name), value) for name, value in row.items()), key=lambda item: item[0])


def _without_row_numbers(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return [(name, _without_row_numbers(item)) for name, item in _by_name(value) if name.lower() not in _ROW_NUMBERS]


def _by_problem(keys: Iterable[str], column: Column) -> list[list[float]]:
    problems: dict[str, list[float]] = defaultdict(list)
    for key, row in zip(keys, column, strict=True):
        problems[key] += row
    return [values for values in problems.values() if values]


def _estimate(name: str, value: float, low: float, high: float) -> Metrics:
    return {name: value, f"{name}/low": low, f"{name}/high": high}
