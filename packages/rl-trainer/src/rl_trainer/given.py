"""What a program gives to `train` or `evaluate` as objects, beside its config."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_config import Config, ConfigError

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]
Rows = Iterable[Mapping[str, Any]]
Reward = Callable[..., Any] | tuple[Callable[..., Any], float]


@dataclass(frozen=True, kw_only=True)
class Given:
    train_rows: Rows | None = None
    val_rows: Rows | None = None
    rewards: Sequence[Reward] = ()
    loop: Callable[[Any], object] | None = None
    callbacks: Sequence[Callable[[int, dict[str, Any]], object]] = ()

    def __post_init__(self) -> None:
        if self.loop is not None:
            _check_function(self.loop, "loop", ["session"])
        for callback in self.callbacks:
            _check_function(callback, "callbacks", ["step", "metrics"])


def listed(rewards: Reward | Sequence[Reward]) -> list[Reward]:
    """A list of rewards, also from a single one."""
    if callable(rewards) or (isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)):
        return [rewards]
    return list(rewards)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _check_function(function: Callable[..., object], key: str, arguments: list[str]) -> None:
    """Refuses now what would fail only after the model has loaded, or never run at all."""
    wanted = f"a plain function of ({', '.join(arguments)})"
    if not callable(function):
        raise ConfigError(f"{key}: {function!r} must be {wanted}.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ConfigError(f"{key}: `{name_of(function)}` must be {wanted}, without `async` or `yield`.")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise ConfigError(f"{key}: `{name_of(function)}` must be {wanted}: {error}.") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
