"""What a person sees. Progress goes to stderr, and results to stdout."""

import contextlib
import json
import logging
import math
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Any, Self

import rich.progress
from rich.console import Console

from rl_config import Config
from rl_config.terminal import printable
from rl_trainer.metrics import Metrics


def say(text: str) -> None:
    """Prints progress, without escape codes. Losing the terminal, or the reader of a pipe, must not cost a run."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints a result, without escape codes."""
    print(printable(text))


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Keeps escape codes out of a command's log lines, and out of the traceback that ends it."""
    handler = logging.lastResort
    assert handler
    earlier = handler.formatter
    handler.setFormatter(_PrintableFormatter())
    try:
        yield
    except Exception:
        sys.excepthook = lambda kind, error, trace: say("".join(traceback.format_exception(error)).rstrip())
        raise
    finally:
        handler.setFormatter(earlier)


def settings(config: Config, train_prompts: int, val_prompts: int, hardware: str, start: int) -> None:
    trainer, rollout, updates = config.trainer, config.rollout, config.algorithm.updates_per_step
    samples = trainer.prompts_per_step * rollout.samples_per_prompt
    size = f"Each step: {trainer.prompts_per_step} prompts x {rollout.samples_per_prompt} samples = {samples} samples"
    if trainer.mode == "rollout_only":
        say(f"Sampling from {config.model.path}, without training.\n{size}.")
    else:
        say(f"Training {config.model.path} with {config.algorithm.name} on {hardware}.")
        say(f"{size}, in {updates} update{'s' * (updates > 1)}.")
    if (warmup := config.critic.warmup_steps) >= trainer.steps and trainer.mode != "rollout_only":
        say(f"The policy won't change: critic.warmup_steps={warmup} takes all of trainer.steps={trainer.steps}.")
    elif warmup and trainer.mode != "rollout_only":
        say(f"Up to step {warmup}, only the critic is updated.")
    if trainer.mode == "train_only":
        say(f"Batches: those of {trainer.replay}. There is no sampler, and so no validation. Steps: {trainer.steps}.")
    else:
        say(
            f"Prompts: {train_prompts} for training, {val_prompts} for validation. Steps: {trainer.steps}.\n"
            f"Sampling: temperature {rollout.temperature}, top_p {rollout.top_p}, "
            f"top_k {rollout.top_k or 'off'}, at most {rollout.max_new_tokens} new tokens."
        )
    say(f"Run folder: {trainer.output_dir}" + (f" (resuming after step {start})" if start else ""))


class Progress:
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

    def stepped(self, step: int, metrics: Metrics) -> None:
        self._last = [*self._last[-9:], metrics["time/step"]]
        left = (self._steps - step) * fmean(self._last)
        status = f"reward {metrics['reward/mean']:.3f}  length {metrics['response/length']:.0f}  "
        if "actor/teacher_kl" in metrics:
            status += f"teacher_kl {metrics['actor/teacher_kl']:.3f}  "
        if metrics["reward/unscored"]:
            status += f"unscored {metrics['reward/unscored']}  "
        status += f"{metrics['time/step']:.1f} s/step  {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")

    def validated(self, step: int, metrics: Metrics) -> None:
        say(f"validation at step {step}: {'  '.join(f'{k} {v:.3g}' for k, v in metrics.items())}")


def summary(
    history: Sequence[Mapping[str, Any]], before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]
) -> str:
    """The first few validation answers before and after training, and how the metrics moved."""
    lines = []
    for old, new in zip(before[:3], after, strict=False):
        prompt = (
            old["prompt"] if isinstance(old["prompt"], str) else str((old["prompt"] or [{}])[-1].get("content", ""))
        )
        lines += [f"prompt: {excerpt(prompt)}", f"before: {excerpt(old['completion'])}"]
        lines += [f"after:  {excerpt(new['completion'])}", ""]
    first, last = history[0], history[-1]
    names = [name for name in last if name.startswith("val/") and name in first] or ["reward/mean"]
    return "\n".join(
        lines + [f"{name}: {first[name]:.3g} -> {last[name]:.3g}" for name in names if name in first and name in last]
    )


def evaluation(metrics: Metrics) -> str:
    """The result of `rl eval`, with each interval beside its estimate."""
    lines = []
    for name, value in metrics.items():
        low, high = (metrics.get(f"{name}/{end}", math.nan) for end in ("low", "high"))
        if not name.endswith(("/low", "/high")) or name.rpartition("/")[0] not in metrics:
            lines.append(f"{name}: {value:.4g}" + f"  (95% interval {low:.3g} to {high:.3g})" * (low <= high))
    return "\n".join(lines) + "\n"


def differences(result: Mapping[str, Any]) -> str:
    """The result of `rl check`."""
    model = "a shrunken copy of the model" if result["shrunken"] else "the model"
    lines = [f"Against plain transformers in float32, with {model} in {result['dtype']}:"]
    for name, limit in result["limits"].items():
        lines.append(
            f"{name:28}{result[name]:9.1e}  limit {limit:<9.2g}{'TOO LARGE' if name in result['failed'] else 'ok'}"
        )
    return "\n".join(lines) + "\n"


def excerpt(text: str, limit: int = 240) -> str:
    """On one line, with no character that a terminal would act on."""
    text = text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
