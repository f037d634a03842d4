"""Summaries of episodes. Means of rewards are over the scored episodes only."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rl_trainer.collect import Episode

Metrics = dict[str, float]


def training_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards, trajectories = _rewards(episodes), [own for episode in episodes for own in episode.trajectories]
    own = {"mean": fmean(rewards), "std": pstdev(rewards), "unscored": len(episodes) - len(rewards)}
    logprobs = [logprob for own in trajectories for logprob in compress(own.logprobs, own.loss_mask)]
    metrics = {
        **_with_extras("reward", own, episodes),
        "response/length": fmean(episode.tokens for episode in episodes),
        "response/truncated": fmean(episode.truncated for episode in episodes),
        "rollout/entropy": -fmean(logprobs),
    }
    left_out = len({episode.group for episode in episodes if not episode.kept})
    return metrics | {"rollout/replaced_groups": left_out} if left_out else metrics


def by_source(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    """All as `val`, and as `val/SOURCE` those of each `data_source`."""
    members = defaultdict(list, val=list(episodes))
    for episode in episodes:
        if source := episode.prompt.example.source:
            members[f"val/{source}"].append(episode)
    return members


def validation_metrics(episodes: Sequence[Episode]) -> Metrics:
    metrics: Metrics = {}
    for prefix, members in by_source(episodes).items():
        rewards = _rewards(members)
        own = {
            "reward": fmean(rewards or [math.nan]),
            "unscored": len(members) - len(rewards),
            "response_length": fmean(episode.tokens for episode in members),
        }
        metrics |= _with_extras(prefix, own, members)
    return metrics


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
