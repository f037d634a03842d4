"""Says in plain words when a run is going wrong, and which setting to change."""

import contextlib
import errno
import logging
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rl_config import Config
from rl_trainer.errors import TrainingError
from rl_trainer.run.display import excerpt
from rl_trainer.run.files import read_objects
from rl_trainer.run.logs import WARNINGS
from rl_trainer.sampling.metrics import Metrics

log = logging.getLogger(__name__)

_WINDOW = 5
_DIVERGED = "The run diverged: after step {} "
_NO_GRADIENT = re.compile(r"The actor had no finite gradient in steps? (?P<first>\d+)")
_ENOUGH_PROMPTS = 5
_NOT_FINITE = "logits are not finite"  # What samplers say.
_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|can't allocate memory|running low on memory", re.I)
_LOWER_MEMORY = {
    "start-up": "raise actor.devices, or set model.lora.rank, actor.offload_weights or cluster.colocate=false",
    "sampling": "lower rollout.memory_fraction, set actor.offload_optimizer, or raise rollout.devices",
    "training": "lower actor.max_tokens_per_micro_batch, set actor.options.gradient_checkpointing=true, "
    "or raise actor.devices",
    "saving": "set actor.offload_optimizer, or raise actor.devices",
}


class Watch:
    """Judges the last few steps, or all of a shorter run. Each warning is given once."""

    def __init__(self, config: Config) -> None:
        self._config, self._given = config, set[str]()
        self._recent: deque[Metrics] = deque(maxlen=_WINDOW)
        self._highest_entropy = 0.0
        # By role: the steps whose gradient wasn't finite since the last that was, and how many were.
        self._not_finite: dict[str, list[int]] = {"actor": [], "critic": []}
        self._finite = Counter[str]()

    def resumed(self, history: Iterable[Mapping[str, Any]]) -> None:
        for line in history:
            if line["step"]:
                self._remember(line["step"], {name: math.nan if own is None else own for name, own in line.items()})

    def stepped(self, step: int, metrics: Metrics) -> None:
        self._remember(step, metrics)
        if len(self._recent) == _WINDOW or step == self._config.trainer.steps:
            for kind, text in self._faults(f"in steps {step - len(self._recent) + 1} to {step}").items():
                self._warn(kind, text)

    def validated(self, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        """One answer for all may be what the task wants, but then it isn't better for some prompts than for others."""
        answers, rewards = ({record[name] for record in records} for name in ("completion", "reward"))
        if step and len(records) >= _ENOUGH_PROMPTS and len(answers) == 1 and len(rewards - {None}) > 1:
            self._warn(
                "constant",
                f"All {len(records)} validation prompts got the same answer at step {step}: {excerpt(answers.pop())}. "
                "The model ignores its prompt. Lower actor.optimizer.lr, or give less credit for a wrong answer.",
            )

    @property
    def in_doubt(self) -> bool:
        """Whether the last gradient wasn't finite, so that the weights may have diverged."""
        return any(self._not_finite.values())

    def would_stop(self, metrics: Metrics) -> bool:
        """Whether `check_gradients` ends the run once it has had this step."""
        return any(
            len(steps) + 1 >= _WINDOW and not math.isfinite(metrics.get(f"{role}/grad_norm", 0))
            for role, steps in self._not_finite.items()
        )

    def check_gradients(self, *, finished: bool = False) -> None:
        """Ends a run in which several gradients in a row weren't finite. At its end two do, or one of two."""
        for role, steps in self._not_finite.items():
            if steps and len(steps) >= (min(self._finite[role], 2) if finished else _WINDOW):
                when = f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
                remedy = "Look for a division by 0 in a loss or an advantage of your own, or for huge rewards"
                if self._finite[role]:
                    remedy = f"The run may have diverged. Lower {role}.optimizer.lr in another trainer.output_dir"
                if self._config.model.dtype != "float32":
                    remedy += ", or try model.dtype=float32"
                raise TrainingError(f"The {role} had no finite gradient in {when}, so no model is written. {remedy}.")

    def _remember(self, step: int, metrics: Metrics) -> None:
        for role, steps in self._not_finite.items():
            # A norm of 0 means that nothing was trained, which says nothing either way.
            if not math.isfinite(norm := metrics.get(f"{role}/grad_norm", 0)):
                steps.append(step)
            elif norm:
                steps.clear()
                self._finite[role] += 1
        self._recent.append(metrics)
        self._highest_entropy = max(self._highest_entropy, metrics["rollout/entropy"])

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            log.warning("%s", text)

    def _faults(self, when: str) -> dict[str, str]:
        config, rollout, recent, faults = self._config, self._config.rollout, self._recent, {}

        def mean(name: str) -> float:
            return fmean(metrics.get(name, 0) for metrics in recent)

        # A critic trains on any rewards, so there only their spread shows whether they say anything.
        flat = not mean("reward/std") and len({metrics["reward/mean"] for metrics in recent}) == 1
        if not config.algorithm.teacher and (flat or all(m.get("actor/trained_samples") == 0 for m in recent)):
            faults["signal"] = (
                f"Nothing was learnt {when}: within each group, all samples got the same reward. If that goes on, give "
                "partial credit, or raise rollout.samples_per_prompt, rollout.temperature or rollout.max_new_tokens."
            )
        if "signal" in faults and config.algorithm.mask_truncated and mean("response/truncated") == 1:
            faults["signal"] = (
                f"Nothing was learnt {when}: all samples were truncated, and algorithm.mask_truncated leaves those "
                "out. Raise rollout.max_new_tokens."
            )
        if (share := mean("response/truncated")) > 0.5:
            turns = ", or rollout.max_turns" if rollout.tools or rollout.environment or rollout.agent else ""
            faults["truncated"] = (
                f"{share:.0%} of the samples {when} were truncated. If their ends matter, raise "
                f"rollout.max_new_tokens, which is {rollout.max_new_tokens}{turns}."
            )
        if (entropy := mean("rollout/entropy")) < min(self._highest_entropy / 10, 0.05):
            faults["entropy"] = (
                f"Entropy has collapsed, from {self._highest_entropy:.2g} to {entropy:.2g} {when}, so the samples "
                "hardly differ. Unless the task is solved, lower actor.optimizer.lr, or raise algorithm.entropy_coef."
            )
        limit = 0.01 if config.model.dtype == "float32" else 0.1
        remedy = "Run `rl check`, and try model.dtype=float32 or algorithm.correction=token."
        if mean("rollout/staleness"):
            limit, remedy = 0.5, "Lower algorithm.max_staleness or actor.optimizer.lr."
        if (gap := mean("rollout/logprob_gap")) > limit:
            faults["drift"] = f"Sampler and trainer have drifted apart by {gap:.2g} in log-prob {when}. {remedy}"
        return faults


def shows_divergence(error: BaseException) -> bool:
    return _NOT_FINITE in str(error)


def divergence(config: Config, step: int, saved: Sequence[int]) -> TrainingError:
    """For weights that give no finite logits after `step`. `saved` are the steps with a checkpoint."""
    if not step:
        return TrainingError(f"model.path: the logits of {config.model.path} are not finite in {config.model.dtype}.")
    earlier = [own for own in saved if own < step]
    kept = f" The checkpoint of step {earlier[-1]} is kept." if earlier else ""
    return TrainingError(
        f"{_DIVERGED.format(step)}the model's logits are not finite, so no model is written.{kept} Lower "
        f"actor.optimizer.lr, which is {config.actor.optimizer.lr:g}, and start again in another trainer.output_dir."
    )


def diverged_after(run: Path, step: int) -> bool:
    """Whether the weights of `step` ended the run. Their checkpoint may have been written before the sampler saw it."""
    return any(str(line.get("message")).startswith(_DIVERGED.format(step)) for line in read_objects(run / WARNINGS))


def lacked_gradient(run: Path, step: int) -> bool:
    """Whether the run ended because the actor had no finite gradient with the weights of `step`."""
    ended = (_NO_GRADIENT.match(str(line.get("message"))) for line in read_objects(run / WARNINGS))
    # Such a gradient is never applied, so the weights are still those of the step before the first.
    return any(step >= int(found["first"]) - 1 for found in ended if found)


def lacks_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Explains a lack of memory or of disk space, here or in a worker."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, TrainingError) and name != "start-up":
            raise  # It is complete, and may quote a reward's own error.
        resume = "The same command then resumes from the last whole checkpoint."
        if found := [line.strip() for line in text.splitlines() if _NO_MEMORY.search(line)]:
            raise TrainingError(
                f"Out of memory in {name}. To use less, {_LOWER_MEMORY[name]}. {resume} {found[-1]}"
            ) from error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in text:
            raise TrainingError(f"The disk is full. Make room, or lower trainer.keep_checkpoints. {resume}") from error
        raise
