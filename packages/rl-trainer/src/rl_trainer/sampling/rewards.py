"""Builds a run's reward loop, and the collector that feeds it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rl_config import Config, RewardFunctionConfig
from rl_reward import RewardLoop
from rl_trainer.data import Example
from rl_trainer.data.task import Reward, check_rewards
from rl_trainer.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from rl_trainer.runtime.roles import Roles
    from rl_trainer.sampling.collect import Collector


@contextlib.contextmanager
def reward_loop(config: Config, callables: Sequence[Reward], examples: Sequence[Example]) -> Iterator[RewardLoop]:
    """Checked against the data. Rows that all name a `data_source` bring their graders, as they do in verl."""
    reward = config.reward
    episodes = bool(config.rollout.agent or config.rollout.environment) and not config.algorithm.teacher
    required = not (config.algorithm.teacher or episodes)
    if required and not (reward.functions or reward.models or reward.services or callables):
        reward.functions = [RewardFunctionConfig(name="data_source")] * all(example.source for example in examples)
    with RewardLoop(reward, callables, required=required, episodes=episodes) as loop:
        check_rewards(loop, examples)
        yield loop


def attach_reward_models(config: Config, roles: "Roles", scorer: RewardLoop) -> None:
    if config.reward.models:
        from rl_reward.models import RewardModelManager

        scorer.attach(RewardModelManager(config.reward, roles.reward_model))


def check_reward_models(config: Config) -> None:
    if config.reward.models and config.trainer.mode != "train_only":
        from rl_reward.models import check_models

        check_models(config.reward)


@contextlib.contextmanager
def collecting(config: Config, vocabulary: Vocabulary, roles: "Roles", scorer: RewardLoop) -> Iterator["Collector"]:
    from rl_rollout.routed import RoutedSampler
    from rl_trainer.sampling.collect import Collector

    assert roles.sampler
    attach_reward_models(config, roles, scorer)
    collector = Collector(config, vocabulary, RoutedSampler(roles.sampler.replicas), scorer)
    try:
        yield collector
    finally:
        roles.events.wait(collector.close(), lambda: None)


def listed(rewards: Reward | Sequence[Reward]) -> list[Reward]:
    if callable(rewards) or (isinstance(rewards, tuple) and len(rewards) == 2 and isinstance(rewards[1], int | float)):
        return [rewards]
    return list(rewards)
