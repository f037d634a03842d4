"""Where a reward function comes from: described in the parent, loaded in each worker."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rl_config import ConfigError, RewardConfig
from rl_config.support.code import load_object, summary
from rl_config.support.pickling import dumps, home_of, unwrap_partial
from rl_reward.graders import prepare_grader


@dataclass(frozen=True)
class Source:
    """A built-in's name or `where:function`; or a pickled callable, with its name as the label."""

    label: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    pickled: bytes | None = None
    config: RewardConfig = field(default_factory=RewardConfig)
    """Where a built-in finds its sandbox."""

    @classmethod
    def named(cls, name: str, kwargs: dict[str, Any], config: RewardConfig) -> "Source":
        """Also takes verl's `file.py` and slime's `package.module.function`."""
        if name.endswith(".py"):
            name += ":compute_score"
        elif ":" not in name and "." in name and all(part.isidentifier() for part in name.split(".")):
            name = ":".join(name.rsplit(".", 1))
        return cls(name, dict(kwargs), config=config)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Source":
        if not callable(function):
            raise ConfigError(
                f"Reward {function!r} is not callable. A built-in or a file is named in reward.functions."
            )
        inner = unwrap_partial(function)
        label = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        try:
            return cls(label, pickled=dumps(function, [home_of(function)]))
        except Exception as error:
            raise ConfigError(f"Reward `{label}` can't be sent to a worker process: {error}.") from None

    @property
    def is_built_in(self) -> bool:
        return self.pickled is None and ":" not in self.label

    def load(self) -> Callable[..., Any]:
        function: Callable[..., Any]
        try:
            if self.pickled is not None:
                function = pickle.loads(self.pickled)
            elif not self.is_built_in:
                # Unlike `python train.py`, a console script doesn't look for modules where it was started.
                sys.path.append(os.getcwd())
                function = load_object(self.label, "Reward")
            else:
                function = prepare_grader(self.label, self.kwargs, self.config)
        except ConfigError:
            raise
        except BaseException as error:
            raise ConfigError(f"Reward `{self.label}` failed to import: {summary(error)}") from None
        return function
