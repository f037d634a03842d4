"""Ends a run whose logits or gradients are no longer finite, and tells afterwards which weights did that."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_config import Config
from rl_trainer.errors import TrainingError
from rl_trainer.run.files import read_objects, trained_lines
from rl_trainer.run.logs import WARNINGS

_STEPS_IN_A_ROW = 5
_NOT_FINITE = "logits are not finite"  # What samplers say.


class GradientGuard:
    """Counts the steps whose gradient wasn't finite."""

    def __init__(self, config: Config, history: Iterable[Mapping[str, Any]] = ()) -> None:
        self._config = config
        # By role: the steps whose gradient wasn't finite since the last that was, and how many were.
        self._not_finite: dict[str, list[int]] = {"actor": [], "critic": []}
        self._finite = Counter[str]()
        for line in trained_lines(history):
            self.stepped(line["step"], line)

    @property
    def in_doubt(self) -> bool:
        """Whether the last gradient wasn't finite, so that the weights may have diverged."""
        return any(self._not_finite.values())

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        for role, steps in self._not_finite.items():
            norm = metrics.get(f"{role}/grad_norm", 0)
            # A norm of 0 means that nothing was trained, which says nothing either way.
            if not math.isfinite(norm):
                steps.append(step)
            elif norm:
                steps.clear()
                self._finite[role] += 1

    def fault(self, *, finished: bool = False) -> TrainingError | None:
        """The error for several such gradients in a row. At a run's end two are enough, or one of two."""
        for role, steps in self._not_finite.items():
            if steps and len(steps) >= (min(self._finite[role], 2) if finished else _STEPS_IN_A_ROW):
                when = f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
                remedy = "Look for a division by 0 in a loss or an advantage of your own, or for huge rewards"
                if self._finite[role]:
                    remedy = f"The run may have diverged. Lower {role}.optimizer.lr in another trainer.output_dir"
                if self._config.model.dtype != "float32":
                    remedy += ", or try model.dtype=float32"
                message = f"The {role} had no finite gradient in {when}, so no model is written. {remedy}."
                return TrainingError(message, **{f"{role}_without_gradient_from": steps[0]})
        return None


def shows_divergence(error: BaseException) -> bool:
    """Whether a sampler has met logits that aren't finite."""
    return _NOT_FINITE in str(error) and "diverged_after" not in getattr(error, "facts", {})


def divergence(config: Config, step: int, saved: Sequence[int]) -> TrainingError:
    """The error for weights that give no finite logits after `step`. `saved` are the steps with a checkpoint."""
    if not step:
        message = f"model.path: the logits of {config.model.path} are not finite in {config.model.dtype}."
        return TrainingError(message, diverged_after=0)
    earlier = [number for number in saved if number < step]
    kept = f" The checkpoint of step {earlier[-1]} is kept." if earlier else ""
    return TrainingError(
        f"The run diverged: after step {step} the model's logits are not finite, so no model is written.{kept} Lower "
        f"actor.optimizer.lr, which is {config.actor.optimizer.lr:g}, and start again in another trainer.output_dir.",
        diverged_after=step,
    )


def diverged_after(run: Path, step: int) -> bool:
    """Whether the weights of `step` ended the run. Their checkpoint may have been written before the sampler saw it."""
    return any(line.get("diverged_after") == step for line in read_objects(run / WARNINGS))


def lacked_gradient(run: Path, step: int) -> bool:
    """Whether the run ended because the actor had no finite gradient with the weights of `step`."""
    firsts = (line.get("actor_without_gradient_from") for line in read_objects(run / WARNINGS))
    # Such a gradient is never applied, so the weights are still those of the step before the first.
    return any(step >= first - 1 for first in firsts if first)
