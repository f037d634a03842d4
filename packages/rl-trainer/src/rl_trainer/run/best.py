"""Which step validated best. Only steps that were scored by the same code, and can still be exported, are ranked."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rl_config import ConfigError, TrainerConfig
from rl_trainer.metrics import was_scored
from rl_trainer.run.checkpoints import Checkpoints
from rl_trainer.run.files import flatten, read_lines, read_settings
from rl_trainer.run.origin import Edit, read_origin

History = Sequence[Mapping[str, Any]]
_VALIDATIONS = 10


class Best(NamedTuple):
    """The first trained step with the best value."""

    step: int
    value: float
    metric: str
    base_value: float | None
    """The value at step 0, if that is comparable."""

    @property
    def base_wins(self) -> bool:
        return self.base_value is not None and _merit(self.metric, self.base_value) >= _merit(self.metric, self.value)


def lower_is_better(metric: str) -> bool:
    """True for `val/loss`, and for any other metric whose name ends with the word `loss` or `kl`."""
    return re.split("[/_]", metric)[-1] in ("loss", "kl")


def _merit(metric: str, value: float) -> float:
    return -value if lower_is_better(metric) else value


def validation_interval(trainer: TrainerConfig) -> int:
    """`trainer.eval_every`. With nothing to choose from, `trainer.keep_best` would mean nothing."""
    if trainer.keep_best and not trainer.eval_every:
        return max(trainer.steps // _VALIDATIONS, 1)
    return trainer.eval_every


def best_of(run: Path, history: History | None = None) -> Best | None:
    """By the run's `trainer.keep_best`, or else by `val/reward`, which for SFT and DPO is `val/loss`."""
    settings = dict(flatten(read_settings(run)))
    default = "val/loss" if settings.get("algorithm.name") in ("sft", "dpo") else "val/reward"
    metric = settings.get("trainer.keep_best") or default
    history = read_lines(run / "metrics.jsonl") if history is None else history
    latest = by_code(history, read_origin(run)["edits"])[-1]
    return best_among(latest, metric, Checkpoints(run / "checkpoints").steps())


def best_among(history: History, metric: str, steps: Collection[int]) -> Best | None:
    values = {
        line["step"]: line[metric] for line in history if line.get(metric) is not None and was_scored(line, metric)
    }
    ranked = [step for step in values if step and step in steps]
    if not ranked:
        return None
    step = max(ranked, key=lambda step: _merit(metric, values[step]))
    return Best(step, values[step], metric, values.get(0))


def by_code(history: History, edits: Sequence[Edit]) -> list[History]:
    """The history, cut at each edit of the code."""
    cuts = [0, *(edit["first_step"] for edit in edits), float("inf")]
    return [[line for line in history if first <= line["step"] < end] for first, end in pairwise(cuts)]


def check_metric(history: History, metric: str) -> None:
    seen = sorted({name for line in history for name in line if name.startswith("val/")})
    if seen and metric not in seen:
        raise ConfigError(f"trainer.keep_best={metric} is not among the validation's metrics: {', '.join(seen)}.")
