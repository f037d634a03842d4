"""Turn what reward functions return into scores."""

import math
import numbers
import reprlib
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rl_config.support.redaction import redacted
from rl_reward.coverage import Coverage
from rl_reward.protocol import failure
from rl_reward.records import Sample, Score

# Parts such as 0.7, 0.2 and 0.1 add up to just under 1.
_ROUNDING = 1e-9
_NO_SCORE = Score(None)
_CUT_OFF = "The episode was cut off (rollout.max_turns, rollout.max_new_tokens) before it got a reward."


def read_one(result: Any, *, may_abstain: bool = False) -> Score:
    """One function's score for one sample. A function that abstains gives neither a reward nor an error."""
    metrics = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return failure(f"returned a dict without `score`: {reprlib.repr(result)}")
        extras = {str(key): _finite(value) for key, value in result.items() if key != "score"}
        metrics = {key: value for key, value in extras.items() if value is not None}
        result = result["score"]
    if result is None or _is_nan(result):
        return Score(None, metrics, None if may_abstain else f"returned {'None' if result is None else 'NaN'}")
    if (reward := _finite(result)) is None:
        return Score(None, metrics, f"returned {reprlib.repr(result)}, which is not a finite number", failed=True)
    return Score(reward, metrics)


def read_list(result: Any, count: int) -> Sequence[Any] | Score:
    """A value for each of a call's samples, or what is wrong with its result."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        return failure(f"returned {reprlib.repr(result)} instead of a list with a score for each completion")
    return values if len(values) == count else failure(f"returned {len(values)} scores for {count} completions")


def means(logged: Mapping[str, list[Any]]) -> dict[str, float]:
    finite = {str(name): [x for x in map(_finite, series) if x is not None] for name, series in logged.items()}
    return {name: sum(x / len(series) for x in series) for name, series in finite.items() if series}


def _is_nan(value: Any) -> bool:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return isinstance(value, numbers.Real | Decimal) and value != value


def _finite(value: Any) -> float | None:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real | Decimal) and math.isfinite(value) else None


class Combiner:
    """Sums the sources' scores and a sample's own, and names their metrics. A name, once given, never changes."""

    def __init__(
        self,
        names: Sequence[str],
        weights: Sequence[float],
        graders: Callable[[Sample], Sequence[int]],
        full_marks: Sequence[float | None],
        coverage: Coverage,
        *,
        episodes: bool,
    ) -> None:
        """The last name is that of a sample's own reward. `graders` gives those that decide on a sample's pass."""
        self._graders, self._full_marks, self._episodes = graders, full_marks, episodes
        self._names, self._coverage = names, coverage
        self._weights = [*weights, 1.0]
        self._reserved = set(names[:-1]) if len(weights) > 1 else set()
        self._labels: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    def combine(self, samples: Sequence[Sample], by_source: Sequence[Sequence[Score]]) -> list[Score]:
        parsed = list(map(_own_score, samples))
        named = zip(self._names, [*by_source, parsed], strict=True)
        self._label((name, key) for name, scores in named for score in scores for key in score.metrics)
        return [self._total(sample, parts) for sample, *parts in zip(samples, *by_source, parsed, strict=True)]

    def _label(self, returned: Iterable[tuple[str, str]]) -> None:
        with self._lock:
            new = set(returned) - self._labels.keys()
            claims = Counter(key for _, key in (*self._labels, *new))
            for name, key in new:
                self._labels[name, key] = f"{name}/{key}" if claims[key] > 1 or key in self._reserved else key

    def _total(self, sample: Sample, parts: Sequence[Score]) -> Score:
        metrics: dict[str, float] = {}
        terms, errors = list[float](), list[str]()
        several = len(parts) - (sample.reward is None) > 1
        for name, weight, part in zip(self._names, self._weights, parts, strict=True):
            for key, value in part.metrics.items():
                metrics[self._labels[name, key]] = value
            if part.error:
                # What failed comes first, since it decides the sample's reward.
                errors.insert(0 if part.failed else len(errors), f"Reward `{name}` {part.error}")
            elif part.reward is not None:
                terms.append(weight * part.reward)
                if several:
                    metrics.setdefault(name, part.reward)
        if sample.error is not None:
            return Score(None, metrics, redacted(sample.error or "The episode failed"), failed=not sample.outage)
        if not errors and not terms:
            if self._episodes and sample.truncated:
                return Score(None, metrics, _CUT_OFF, failed=True)
            errors = self._why_no_reward(sample)
        if not math.isfinite(sum(terms)):
            errors.append(f"The weighted sum of {', '.join(self._names[:-1])} is not finite")
        if errors:
            return Score(None, metrics, redacted("\n".join(errors)), failed=any(part.failed for part in parts))
        return Score(sum(terms, 0.0), metrics, passed=self._passed(parts, self._graders(sample)))

    def _why_no_reward(self, sample: Sample) -> list[str]:
        """For a sample to which no source gave a reward or an error. Nothing, if it is to score 0."""
        has_sources = len(self._names) > 1
        if asked := self._coverage.of(sample.source):
            return [f"Reward `{self._names[index]}` returned None or NaN" for index in asked]
        if self._episodes:
            rest = "no other reward scores its source" if has_sources else "reward.functions is empty"
            return [f"The agent or environment gave no reward, and {rest}."]
        return [f"No reward scores the source {sample.source!r}."] if has_sources else []

    def _passed(self, parts: Sequence[Score], graders: Sequence[int]) -> bool | None:
        passed = None
        for index in graders:
            if (mark := _mark(parts[index])) is None:
                continue
            if (full := self._full_marks[index]) is None and mark > 1:
                return None
            passed = passed is not False and mark >= (1 if full is None else full) - _ROUNDING
        return bool(passed)


def _own_score(sample: Sample) -> Score:
    """What its agent or environment gave it."""
    if sample.reward is None and not sample.metrics:
        return _NO_SCORE
    return read_one({**sample.metrics, "score": sample.reward}, may_abstain=sample.reward is None)


def _mark(part: Score) -> float | None:
    """How right a source found the answer. One that adds bonuses of its own can say so apart from its score."""
    for key in ("correct", "acc", "accuracy"):
        if key in part.metrics:
            return part.metrics[key]
    return part.reward
