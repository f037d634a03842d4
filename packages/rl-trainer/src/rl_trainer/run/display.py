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
from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_trainer.sampling.metrics import Metrics

_TROUBLES = {"reward/failed": "failed", "reward/unscored": "unscored", "rollout/tool_errors": "tool errors"}
_TROUBLE_COUNTS = ("failed", "unscored", "dropped")


def say(text: str) -> None:
    """Prints progress, without escape codes or keys. Losing the terminal, or a pipe's reader, must not cost a run."""
    with contextlib.suppress(OSError):
        print(printable(redacted(text)), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints a result, without escape codes."""
    print(printable(text))


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Keeps escape codes and keys out of a command's log lines, and out of the traceback that ends it."""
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
        epochs = config.algorithm.epochs_per_step
        repeats = f", {epochs} times over" if epochs > 1 else ""
        say(f"{size}, in {updates} update{'s' * (updates > 1)}{repeats}.")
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
        for name, label in _TROUBLES.items():
            if metrics.get(name):
                status += f"{label} {metrics[name]:.0f}  "
        status += f"{metrics['time/step']:.1f} s/step  {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")

    def validated(self, step: int, metrics: Metrics) -> None:
        shown = (f"{name} {_number(value, 3)}" for name, value in metrics.items() if _is_news(name, value))
        say(f"validation at step {step}: {'  '.join(shown)}")


def _is_news(name: str, *values: float | None) -> bool:
    """False for a count that only says that nothing went wrong."""
    kind = name.rpartition("/")[2]
    return kind != "scored" and (kind not in _TROUBLE_COUNTS or any(values))


def _number(value: float | None, digits: int) -> str:
    """A count in full. `metrics.jsonl` has null for a number that isn't finite."""
    if value is None:
        return "nan"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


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
    for name in names:
        if name in first and name in last and _is_news(name, first[name], last[name]):
            lines.append(f"{name}: {_number(first[name], 3)} -> {_number(last[name], 3)}")
    return printable("\n".join(lines))


def evaluation(metrics: Metrics) -> str:
    """The result of `rl eval`, with each interval beside its estimate."""
    lines = []
    for name, value in metrics.items():
        low, high = (metrics.get(f"{name}/{end}", math.nan) for end in ("low", "high"))
        is_end = name.endswith(("/low", "/high")) and name.rpartition("/")[0] in metrics
        if not is_end and _is_news(name, value):
            interval = f"  (95% interval {low:.3g} to {high:.3g})" if low <= high else ""
            lines.append(f"{name}: {_number(value, 4)}{interval}")
    return "\n".join(lines)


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
