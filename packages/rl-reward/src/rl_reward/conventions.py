"""How a reward function is called: the parent turns samples into arguments, and a worker calls and reads."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from rl_config.support.sandbox import SandboxError
from rl_reward.protocol import Outcome
from rl_reward.records import Sample, Score, asked, parts_of, replied, shown
from rl_reward.results import means, read_list, read_one

type Arguments = dict[str, Any]
type Logged = dict[str, list[Any]]

FURTHER = ("thinking", "reply", "truncated", "completion_ids")
"""Arguments that a column of the same name replaces."""
_STANDARD: dict[str, Callable[[Sample], Any]] = {
    "prompt": shown,
    "completion": lambda sample: sample.completion,
    "answer": lambda sample: sample.answer,
    "messages": lambda sample: asked(sample) + replied(sample),
    "row": lambda sample: dict(sample.row),
}


@dataclass(frozen=True)
class Occasion:
    """What a whole-batch function is told besides its samples."""

    step: int = 0
    total_steps: int = 0
    epoch: float = 0.0
    columns: Set[str] = frozenset()
    as_messages: bool = False


@dataclass(frozen=True, kw_only=True)
class Convention:
    """What the parent knows of a function that only the workers have imported. Itself, the native convention."""

    provided: ClassVar[tuple[str, ...]] = tuple(_STANDARD)
    scope: ClassVar[Literal["sample", "group", "batch"]] = "sample"

    named: frozenset[str]
    first: str = ""
    """The name of its first parameter."""
    required: frozenset[str]
    bound: frozenset[str]
    takes_any: bool
    is_async: bool

    def taken(self, offered: Arguments) -> Arguments:
        return {name: value for name, value in offered.items() if self.takes(name)}

    def takes(self, name: str) -> bool:
        return name not in self.bound and (self.takes_any or name in self.named)

    def row_needs(self) -> frozenset[str]:
        """The required parameters that only the data can fill."""
        return self.required - (set(self.provided) - {"answer"}) - set(FURTHER)

    def reads_answer(self) -> bool:
        return not self.named.isdisjoint(["answer", "solution", "ground_truth", "ground_truths", "label", "target"])

    def reads_ids(self) -> bool:
        return "completion_ids" in self.named - self.bound

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        """`samples` are those of one call, by their place in the batch."""
        (sample,) = samples.values()
        arguments = {}
        for name in [*FURTHER, *sample.row, *self.provided] if self.takes_any else self.named:
            if name in self.bound:
                continue
            if name in _STANDARD:
                arguments[name] = _STANDARD[name](sample)
            elif name in sample.row:
                arguments[name] = sample.row[name]
            elif name in FURTHER:
                arguments[name] = further(sample, name)
        return arguments

    def call(self, function: Callable[..., Any], arguments: Arguments, kwargs: Arguments, logged: Logged) -> Any:
        return function(**(arguments | kwargs))

    def read(self, result: Any, count: int, kwargs: Arguments, logged: Logged) -> Outcome:
        values = [result] if self.scope == "sample" else read_list(result, count)
        if isinstance(values, Score):
            return values
        shared, scores = means(logged), (self.read_value(value, kwargs) for value in values)
        return [replace(score, metrics=shared | score.metrics) for score in scores]

    def read_value(self, value: Any, kwargs: Arguments) -> Score:
        return read_one(value)


class BuiltIn(Convention):
    """A grader reads what the model wrote, even if the data has a column called `reply`."""

    def arguments(self, samples: Mapping[int, Sample], occasion: Occasion) -> Arguments:
        (sample,) = samples.values()
        derived = {**parts_of(sample), "is_one_token": len(sample.completion_ids) == 1, "stops": sample.stops}
        return super().arguments(samples, occasion) | self.taken(derived)

    def call(self, function: Callable[..., Any], arguments: Arguments, kwargs: Arguments, logged: Logged) -> Any:
        try:
            return super().call(function, arguments, kwargs, logged)
        except SandboxError as error:
            return Score(None, error=f"couldn't run the reply's code: {error}")

    def read_value(self, value: Any, kwargs: Arguments) -> Score:
        return value if isinstance(value, Score) else read_one(value)


def further(sample: Sample, name: str) -> Any:
    """The value of one of `FURTHER`."""
    return list(sample.completion_ids) if name == "completion_ids" else parts_of(sample)[name]
