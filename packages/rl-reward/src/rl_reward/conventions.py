"""How a reward function is called. Each calling convention turns samples into keyword arguments."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

from rl_config import ConfigError
from rl_reward.records import Sample


@dataclass(frozen=True, kw_only=True)
class Convention:
    """What the parent knows of a function that only the workers have imported."""

    provided: ClassVar[tuple[str, ...]]

    named: frozenset[str]
    required: frozenset[str]
    bound: frozenset[str]
    takes_any: bool
    is_async: bool

    def takes(self, name: str) -> bool:
        return name not in self.bound and (self.takes_any or name in self.named)

    def row_needs(self) -> frozenset[str]:
        """The required parameters that only the data can fill."""
        return self.required - (set(self.provided) - {"answer"})


class Native(Convention):
    """One call for each sample."""

    provided = ("prompt", "completion", "answer", "messages", "row")

    def arguments(self, sample: Sample) -> dict[str, Any]:
        prompt = [{"role": "user", "content": sample.prompt}] if isinstance(sample.prompt, str) else sample.prompt
        offered = {
            **sample.row,
            "prompt": sample.prompt,
            "completion": sample.completion,
            "answer": sample.answer,
            "messages": [*prompt, *_reply(sample)],
            "row": dict(sample.row),
        }
        return {name: value for name, value in offered.items() if self.takes(name)}


class Trl(Convention):
    """One call for a whole batch, with a list for each argument."""

    provided = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

    def arguments(self, samples: Sequence[Sample], columns: Set[str], step: int, total_steps: int) -> dict[str, Any]:
        offered: dict[str, Any] = {
            name: [sample.row.get(name) for sample in samples]
            for name in sorted(columns - {"prompt", "completion"})
            if self.takes(name)
        }
        if "answer" in columns:
            offered["answer"] = [sample.row.get("answer", sample.answer) for sample in samples]
        offered |= {
            "prompts": [sample.prompt for sample in samples],
            "completions": [s.completion if isinstance(s.prompt, str) else _reply(s) for s in samples],
            "completion_ids": [list(sample.completion_ids) for sample in samples],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=total_steps),
        }
        return {name: value for name, value in offered.items() if self.takes(name)}

    def loggers(self, logged: dict[str, list[Any]]) -> dict[str, Callable[..., None]]:
        """The arguments that can only be made in the worker. `log_metric` collects its values in `logged`."""
        offered: dict[str, Callable[..., None]] = {
            "log_metric": lambda name, value: logged.setdefault(name, []).append(value),
            "log_extra": lambda column, values: None,
        }
        return {name: value for name, value in offered.items() if self.takes(name)}


def recognise(function: Callable[..., Any], label: str, kwargs: Mapping[str, Any]) -> Convention:
    """Choose the convention by the function's signature, and check that the function takes `kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Reward `{label}` has no readable signature: {error}.") from None
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ConfigError(f"Reward `{label}` takes `{p.name}` by position only, but arguments are given by name.")
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := sorted(kwargs.keys() - named)):
        raise ConfigError(
            f"Reward `{label}` doesn't take `{unknown[0]}`, which its kwargs set. "
            f"Its parameters are: {', '.join(named) or 'none'}."
        )
    bound = frozenset(kwargs)
    while isinstance(function, functools.partial):
        bound, function = bound.union(function.keywords), function.func
    layers = (function, inspect.unwrap(function), type(function).__call__)
    convention = Trl if "completion" not in named and named.keys() & Trl.provided else Native
    return convention(
        named=frozenset(named),
        required=frozenset(name for name, p in named.items() if p.default is p.empty) - bound,
        bound=bound,
        takes_any=takes_any,
        is_async=any(map(inspect.iscoroutinefunction, layers)),
    )


def _reply(sample: Sample) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": sample.completion}]
