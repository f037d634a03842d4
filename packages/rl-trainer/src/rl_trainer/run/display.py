"""What a person sees. Progress goes to stderr, and results to stdout."""

import contextlib
import json
import logging
import math
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_config.support.redaction import redacted
from rl_config.support.terminal import printable
from rl_trainer.metrics import Metrics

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


def is_news(name: str, *values: float | None) -> bool:
    """False for a count that only says that nothing went wrong."""
    kind = name.rpartition("/")[2]
    return kind != "scored" and (kind not in _TROUBLE_COUNTS or any(values))


def number(value: float | None, digits: int) -> str:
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
    names = [name for name in last if name.startswith("val/") and name in first]
    if not names:
        names = ["reward/mean" if "reward/mean" in last else "actor/loss"]
    for name in names:
        if name in first and name in last and is_news(name, first[name], last[name]):
            lines.append(f"{name}: {number(first[name], 3)} -> {number(last[name], 3)}")
    return printable("\n".join(lines))


def evaluation(metrics: Metrics) -> str:
    """The result of `rl eval`, with each interval beside its estimate."""
    lines = []
    for name, value in metrics.items():
        low, high = (metrics.get(f"{name}/{end}", math.nan) for end in ("low", "high"))
        is_end = name.endswith(("/low", "/high")) and name.rpartition("/")[0] in metrics
        if not is_end and is_news(name, value):
            interval = f"  (95% interval {low:.3g} to {high:.3g})" if low <= high else ""
            lines.append(f"{name}: {number(value, 4)}{interval}")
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
