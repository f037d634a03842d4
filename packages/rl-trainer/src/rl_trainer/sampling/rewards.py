"""Builds a run's reward loop, and the collector that feeds it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rl_config import Config, RewardFunctionConfig, episode_keys, with_values
from rl_reward import RewardLoop, Score
from rl_trainer.data import Example, Prompt
from rl_trainer.data.rendering import PromptMaker
from rl_trainer.data.sources import check_scored
from rl_trainer.data.task import check_rewards, episode_sample
from rl_trainer.given import Given

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from rl_rollout import Rollout
    from rl_trainer.runtime.roles import Roles
    from rl_trainer.sampling.collect import Collector


def has_rewards(config: Config, given: Given) -> bool:
    """Whether anything tells a good sample from a bad one."""
    reward = config.reward
    sources = reward.functions or reward.models or reward.services or given.rewards
    return bool(sources or config.algorithm.teacher or _rewards_itself(config))


def _rewards_itself(config: Config) -> bool:
    """Whether the run, or one of its sources, has an agent or an environment."""
    return bool(episode_keys(config) & {"agent", "environment"})


def with_default_rewards(config: Config, given: Given, examples: Sequence[Example]) -> Config:
    """Rows that all name a `data_source` bring their graders, as they do in verl."""
    if has_rewards(config, given) or not examples or not all(example.data_source for example in examples):
        return config
    return with_values(config, {"reward.functions": [RewardFunctionConfig(name="data_source")]})


@contextlib.contextmanager
def reward_loop(config: Config, given: Given, examples: Sequence[Example]) -> Iterator[RewardLoop]:
    """The run's rewards, checked against the data. A loop of the user's that has no data may do without any."""
    config = with_default_rewards(config, given, examples)
    episodes = _rewards_itself(config) and not config.algorithm.teacher
    required = not (config.algorithm.teacher or episodes or (given.loop and not examples))
    with RewardLoop(config.reward, given.rewards, required=required, episodes=episodes) as loop:
        check_examples(config, given, loop, examples)
        yield loop


def check_examples(config: Config, given: Given, rewards: RewardLoop, examples: Sequence[Example]) -> None:
    """Refuses rows that no reward scores, or that lack what their rewards need."""
    check_scored(config, examples, has_other_reward=bool(given.rewards or config.algorithm.teacher))
    check_rewards(rewards, examples)


async def score_episodes(
    rewards: RewardLoop, episodes: Iterable[tuple[Prompt, "Rollout"]], tokenizer: "PreTrainedTokenizerBase"
) -> list[Score]:
    """A score for each episode, as a run would give it. Episodes of the same `Prompt` object are a group."""
    groups: dict[int, int] = {}
    samples = []
    for prompt, rollout in list(episodes):
        group = groups.setdefault(id(prompt), len(groups))
        samples.append(episode_sample(prompt, rollout, group, tokenizer))
    return await rewards.score(samples)


@contextlib.contextmanager
def collecting(maker: PromptMaker, roles: "Roles", scorer: RewardLoop) -> Iterator["Collector"]:
    from rl_rollout import RoutedSampler
    from rl_trainer.sampling.collect import Collector

    assert roles.sampler
    collector = Collector(maker, RoutedSampler(roles.sampler.replicas), scorer, roles.reward_model)
    try:
        yield collector
    finally:
        roles.events.wait(collector.close(), lambda: None)
