"""Loads the class that `data.curriculum` names, and holds it to its contract."""

import inspect
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from rl_config import Config, ConfigError
from rl_config.support.code import load_object, summary
from rl_trainer.data.adaptive import Adaptive
from rl_trainer.data.examples import Example
from rl_trainer.data.pools import Pool
from rl_trainer.errors import TrainingError
from rl_trainer.state import state_fault

_OFFERED = ("rows", "source", "seed", "shuffle")
_METHODS = {
    "choose": ("step", "count"),
    "update": ("step", "indices", "rewards"),
    "metrics": (),
    "state_dict": (),
    "load_state_dict": ("state",),
}


def curriculum_class(config: Config) -> Any:
    """The class, once it is known to have the methods and to take the arguments that it will get."""
    name, kwargs = str(config.data.curriculum), config.data.curriculum_kwargs
    cls, what = Adaptive if name == "adaptive" else load_object(name, "data.curriculum"), f"data.curriculum `{name}`"
    if not (inspect.isclass(cls) and hasattr(cls, "choose")):
        raise ConfigError(f"{what} must be a class with a method `choose(self, step, count)`.")
    if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict") or (
        hasattr(cls, "update") and not hasattr(cls, "state_dict")
    ):
        raise ConfigError(
            f"{what} needs both `state_dict(self)` and `load_state_dict(self, state)`, or a resumed run would forget "
            "what it has learnt."
        )
    for method, arguments in _METHODS.items():
        if inspect.isfunction(function := vars(cls).get(method)):
            try:
                inspect.signature(function).bind("self", *arguments)
            except TypeError as error:
                raise ConfigError(
                    f"{what}: `{method}` must take ({', '.join(['self', *arguments])}): {error}."
                ) from None
    try:
        inspect.signature(cls).bind(**_taken(cls, dict.fromkeys(_OFFERED)) | kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{what} can't be made: {error}. It is given those of {', '.join(_OFFERED)} that it names, and "
            "data.curriculum_kwargs."
        ) from None
    return cls


class Curriculum:
    """The curriculum of one pool. Rows are counted from the pool's first."""

    def __init__(self, config: Config, pool: Pool) -> None:
        cls, self._size = curriculum_class(config), len(pool.examples)
        # A project may move, so only the name of its file counts.
        self._name = PurePath(str(config.data.curriculum)).name
        self._prefix = f"curriculum/{pool.name}/" if pool.name else "curriculum/"
        offered = _Rows(pool.examples), pool.name or None, config.trainer.seed, config.data.shuffle
        try:
            self._instance = cls(
                **_taken(cls, dict(zip(_OFFERED, offered, strict=True))) | config.data.curriculum_kwargs
            )
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"data.curriculum `{self._name}` can't be made: {summary(error)}") from None
        self._has_checked_state = False

    def choose(self, step: int, count: int) -> list[int]:
        result = self._call("choose", step, count)
        if hasattr(result, "tolist"):
            result = result.tolist()
        rows = list(result) if isinstance(result, Iterable) else []
        if len(rows) != count or not all(
            isinstance(row, numbers.Integral) and 0 <= int(row) < self._size for row in rows
        ):
            raise TrainingError(
                f"data.curriculum `{self._name}`: `choose` must return {count} indices from 0 to {self._size - 1} "
                f"for step {step}, not {reprlib.repr(result)}."
            )
        return [int(row) for row in rows]

    def update(self, step: int, results: Sequence[tuple[int, list[float]]]) -> None:
        self._call("update", step, [row for row, _ in results], [rewards for _, rewards in results])
        if not self._has_checked_state:
            # Now, and not only at the first checkpoint, which may be hours away.
            self.state()
            self._has_checked_state = True

    def metrics(self) -> dict[str, float]:
        metrics = self._call("metrics") or {}
        if not (isinstance(metrics, Mapping) and all(isinstance(value, numbers.Real) for value in metrics.values())):
            raise TrainingError(
                f"data.curriculum `{self._name}`: `metrics` must return a dict of numbers, not {reprlib.repr(metrics)}."
            )
        return {f"{self._prefix}{name}": float(value) for name, value in metrics.items()}

    def state(self) -> dict[str, Any]:
        state = self._call("state_dict")
        if fault := state_fault(state, "state_dict()"):
            raise TrainingError(f"data.curriculum `{self._name}`: {fault}")
        return {"name": self._name, "rows": self._size, "state": state}

    def load(self, saved: Mapping[str, Any] | None) -> bool:
        """Takes up what `state` gave, and returns True; unless that was of another class, or of other rows."""
        if not saved or (saved["name"], saved["rows"]) != (self._name, self._size):
            return False
        self._call("load_state_dict", saved["state"])
        return True

    def _call(self, method: str, *arguments: Any) -> Any:
        """None if the class lacks the method."""
        if not hasattr(self._instance, method):
            return None
        try:
            return getattr(self._instance, method)(*arguments)
        except Exception as error:
            raise TrainingError(f"data.curriculum `{self._name}` failed in `{method}`: {summary(error)}") from error


class _Rows(Sequence[Mapping[str, Any]]):
    """The examples' columns, made on demand."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [example.columns for example in self._examples[index]]
        return self._examples[index].columns


def _taken(cls: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}
