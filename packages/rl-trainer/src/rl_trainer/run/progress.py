"""Shows a run's settings when it starts, and its progress."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

import rich.progress
from rich.console import Console

from rl_config import Config, has_sampler, is_offline, source_weights
from rl_trainer.callbacks import Observer
from rl_trainer.run.best import validation_interval
from rl_trainer.run.display import is_news, number, say
from rl_trainer.run.folder import RunFolder

_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "response/length": "length {:.0f}",
    "actor/teacher_kl": "teacher_kl {:.3f}",
}
_TROUBLES = {"reward/failed": "failed", "reward/unscored": "unscored", "rollout/tool_errors": "tool errors"}


def announce(config: Config, hardware: str, sizes: tuple[int, int], folder: RunFolder, *, own_loop: bool) -> None:
    """Says what the run will do. `sizes` are the numbers of rows for training and for validation."""
    trainer, rollout, start = config.trainer, config.rollout, folder.start
    if trainer.mode == "rollout_only":
        say(f"Sampling from {config.model.path}, without training.")
    else:
        say(f"Training {config.model.path} with {'your loop' if own_loop else config.algorithm.name} on {hardware}.")
    if not own_loop:
        _describe_step(config)
    if trainer.mode == "train_only":
        say(f"Batches: those of {trainer.replay}. There is no sampler, and so no validation. Steps: {trainer.steps}.")
    else:
        kind = "Rows" if is_offline(config) else "Prompts"
        say(f"{kind}: {sizes[0]} for training, {sizes[1]} for validation. Steps: {trainer.steps}.")
    if weights := source_weights(config):
        shares = (f"{name} {weight / sum(weights.values()):.1%}" for name, weight in weights.items())
        say(f"Shares of the sources: {', '.join(shares)}.")
    if has_sampler(config):
        say(
            f"Sampling: temperature {rollout.temperature}, top_p {rollout.top_p}, "
            f"top_k {rollout.top_k or 'off'}, at most {rollout.max_new_tokens} new tokens."
        )
    if folder.resume_step:
        say(f"Run folder: {trainer.output_dir} (resuming after step {start.step})")
    elif start.checkpoint:
        say(f"Run folder: {trainer.output_dir} (going on from {start.checkpoint})")
    else:
        say(f"Run folder: {trainer.output_dir}")
    if (every := validation_interval(trainer)) != trainer.eval_every and sizes[1]:
        say(f"trainer.keep_best has the run validate as with trainer.eval_every={every}.")


def _describe_step(config: Config) -> None:
    trainer, algorithm, samples = config.trainer, config.algorithm, config.rollout.samples_per_prompt
    prompts, warmup = trainer.prompts_per_step, config.critic.warmup_steps
    if is_offline(config):
        say("Each step: 1 row." if prompts == 1 else f"Each step: {prompts} rows.")
        return
    text = f"Each step: {prompts} prompts x {samples} samples = {prompts * samples} samples"
    if trainer.mode == "rollout_only":
        say(f"{text}.")
        return
    text += ", in 1 update" if algorithm.updates_per_step == 1 else f", in {algorithm.updates_per_step} updates"
    if algorithm.epochs_per_step > 1:
        text += f", {algorithm.epochs_per_step} times over"
    say(f"{text}.")
    if warmup >= trainer.steps:
        say(f"The policy won't change: critic.warmup_steps={warmup} takes all of trainer.steps={trainer.steps}.")
    elif warmup:
        say(f"Up to step {warmup}, only the critic is updated.")


class Progress(Observer):
    """A bar on a terminal; elsewhere a line for each step."""

    def __init__(self, steps: int, start: int) -> None:
        self._steps = steps
        self._last: list[float] = []
        columns = ("step", rich.progress.MofNCompleteColumn(), rich.progress.BarColumn(), "{task.description}")
        self._bar = rich.progress.Progress(
            *columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=1
        )
        self._bar.disable = not self._bar.console.is_interactive
        self._task = self._bar.add_task("", total=steps, completed=start)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def stepped(self, step: int, metrics: Mapping[str, float]) -> None:
        self._last = [*self._last[-9:], metrics["time/step"]]
        left = timedelta(seconds=round((self._steps - step) * fmean(self._last)))
        parts = [form.format(metrics[name]) for name, form in _SHOWN.items() if name in metrics]
        if "reward/mean" not in metrics and "actor/loss" in metrics:
            parts.append(f"loss {metrics['actor/loss']:.4g}")
        if "actor/accuracy" in metrics:
            parts.append(f"accuracy {metrics['actor/accuracy']:.2f}")
        parts += [f"{label} {metrics[name]:.0f}" for name, label in _TROUBLES.items() if metrics.get(name)]
        status = "  ".join([*parts, f"{metrics['time/step']:.1f} s/step", f"{left} left"])
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")

    def validated(self, step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        shown = (f"{name} {number(value, 3)}" for name, value in metrics.items() if is_news(name, value))
        say(f"validation at step {step}: {'  '.join(shown)}")
