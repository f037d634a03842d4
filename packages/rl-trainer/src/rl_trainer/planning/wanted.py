"""Which kinds of role a run starts."""

from dataclasses import dataclass
from typing import Self

from rl_config import Config, has_sampler


@dataclass(frozen=True, kw_only=True)
class Wanted:
    engines: bool
    sampler: bool
    reward_models: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        samples = has_sampler(config)
        return cls(engines=config.trainer.mode != "rollout_only", sampler=samples, reward_models=samples)


REWARDS_ONLY = Wanted(engines=False, sampler=False, reward_models=True)
"""For scoring responses that are already written."""
