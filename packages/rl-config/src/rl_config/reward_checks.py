"""Rules for reward models, judges and services."""

from rl_config.errors import ConfigError
from rl_config.schema import RewardConfig


def check_reward(config: RewardConfig) -> None:
    for index, model in enumerate(config.models):
        if model.judge.prompt and model.label is not None:
            raise ConfigError(f"reward.models.{index}.label is for a classifier, and this model is a judge.")
