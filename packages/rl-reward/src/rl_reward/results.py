"""Turn what reward functions return into scores."""

import math
import numbers
import reprlib
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rl_reward.records import Sample, Score


def read_one(result: Any, *, may_abstain: bool = False) -> Score:
    """One function's score for one sample. A function that abstains gives neither a reward nor an error."""
    metrics = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return Score(None, error=f"returned a dict without `score`: {reprlib.repr(result)}")
        extras = {str(key): _finite(value) for key, value in result.items() if key != "score"}
        metrics = {key: value for key, value in extras.items() if value is not None}
        result = result["score"]
    if result is None:
        return Score(None, metrics, None if may_abstain else "returned None")
    if (reward := _finite(result)) is None:
        return Score(None, metrics, f"returned {reprlib.repr(result)}, which is not a finite number")
    return Score(reward, metrics)


def read_list(result: Any, count: int) -> Sequence[Any] | str:
    """A value for each of a call's samples, or what is wrong with its result."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        return f"returned {reprlib.repr(result)} instead of a list with a score for each completion"
    return values if len(values) == count else f"returned {len(values)} scores for {count} completions"


def means(logged: Mapping[str, list[Any]]) -> dict[str, float]:
    finite = {str(name): [x for x in map(_finite, series) if x is not None] for name, series in logged.items()}
    return {name: sum(x / len(series) for x in series) for name, series in finite.items() if series}


def _finite(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | Decimal) and math.isfinite(value) else None


class Combiner:
    """Sums the sources' scores and a sample's own, and names their metrics. A name, once given, never changes."""

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        """The last name is that of a sample's own reward."""
        self._names = names
        self._weights = [*weights, 1.0]
        self._reserved = set(names[:-1]) if len(weights) > 1 else set()
        self._labels: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    def combine(self, samples: Sequence[Sample], by_source: Sequence[Sequence[Score]]) -> list[Score]:
        own = [read_one({**sample.metrics, "score": sample.reward}, may_abstain=True) for sample in samples]
        named = zip(self._names, [*by_source, own], strict=True)
        self._label((name, key) for name, scores in named for score in scores for key in score.metrics)
        return [self._total(sample, parts) for sample, *parts in zip(samples, *by_source, own, strict=True)]

    def _label(self, returned: Iterable[tuple[str, str]]) -> None:
        with self._lock:
            new = set(returned) - self._labels.keys()
            claims = Counter(key for _, key in (*self._labels, *new))
            for name, key in new:
                self._labels[name, key] = f"{name}/{key}" if claims[key] > 1 or key in self._reserved else key

    def _total(self, sample: Sample, parts: Sequence[Score]) -> Score:
        metrics: dict[str, float] = {}
        terms, errors = [], []
        several = len(parts) - (sample.reward is None) > 1
        for name, weight, part in zip(self._names, self._weights, parts, strict=True):
            metrics |= {self._labels[name, key]: value for key, value in part.metrics.items()}
            if part.error:
                errors.append(f"Reward `{name}` {part.error}")
            elif part.reward is not None:
                terms.append(weight * part.reward)
                if several:
                    metrics.setdefault(name, part.reward)
        if sample.error is not None:
            return Score(None, metrics, sample.error or "The episode failed")
        if not errors and not terms:
            errors = [f"Reward `{name}` returned None" for name in self._names[:-1]]
        if not math.isfinite(sum(terms)):
            errors.append(f"The weighted sum of {', '.join(self._names[:-1])} is not finite")
        return Score(None, metrics, "\n".join(errors)) if errors else Score(sum(terms, 0.0), metrics)
