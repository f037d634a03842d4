"""Summaries of episodes. Means of rewards are over the scored episodes only."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_trainer.collect import Episode

Metrics = dict[str, float]


def training_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards, trajectories = _rewards(episodes), [episode.trajectory for episode in episodes]
    own = {"mean": fmean(rewards), "std": pstdev(rewards), "unscored": len(episodes) - len(rewards)}
    return {
        **_with_extras("reward", own, episodes),
        "response/length": fmean(len(trajectory.response_ids) for trajectory in trajectories),
        "response/truncated": fmean(trajectory.truncated for trajectory in trajectories),
        "rollout/entropy": -fmean(logprob for trajectory in trajectories for logprob in trajectory.logprobs),
    }


def validation_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards = _rewards(episodes)
    own = {
        "reward": fmean(rewards),
        "unscored": len(episodes) - len(rewards),
        "response_length": fmean(len(episode.trajectory.response_ids) for episode in episodes),
    }
    return _with_extras("val", own, episodes)


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.score.reward for episode in episodes if episode.score.reward is not None]


def _with_extras(prefix: str, own: Metrics, episodes: Sequence[Episode]) -> Metrics:
    """Adds the mean of each further number that the rewards returned, where it displaces none of ours."""
    extras = defaultdict(list)
    for episode in episodes:
        for name, value in episode.score.metrics.items() if episode.score.reward is not None else ():
            extras[f"extra/{name}" if name in own else name].append(value)
    means = {name: fmean(values) for name, values in sorted(extras.items())}
    return {f"{prefix}/{name}": value for name, value in {**own, **means}.items()}
