"""Summaries of episodes. Means count a failed episode with the reward that it was given, and no unscored one."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, pstdev

from rl_trainer.data import Example
from rl_trainer.metrics import Metrics
from rl_trainer.rounding import differ
from rl_trainer.sampling.episodes import Episode

_TRAINING_NAMES = ("mean", "std", "failed", "unscored")
_SOURCE_NAMES = ("reward", "prompts", "signal", "failed", "unscored", "response_length")
VALIDATION_NAMES = ("reward", "scored", "failed", "unscored", "response_length", "dropped", "problems")


def training_metrics(episodes: Sequence[Episode]) -> Metrics:
    rewards = _rewards(episodes)
    logprobs = [each.logprob_array[each.mask_array] for episode in episodes for each in episode.trajectories]
    metrics = {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards) if differ(rewards) else 0.0,
        "reward/failed": sum(episode.score.failed for episode in episodes),
        "reward/unscored": sum(episode.unscored for episode in episodes),
        **_means("reward", further_values(episodes, _TRAINING_NAMES)),
        "response/length": fmean(episode.tokens for episode in episodes),
        "response/truncated": fmean(episode.truncated for episode in episodes),
        "rollout/entropy": -sum(float(row.sum(dtype="float64")) for row in logprobs) / max(sum(map(len, logprobs)), 1),
    }
    if counts := [e.rollout.metrics["tool_errors"] for e in episodes if "tool_errors" in e.rollout.metrics]:
        metrics["rollout/tool_errors"] = round(sum(counts))
    if left_out := {episode.group for episode in episodes if not episode.kept}:
        metrics["rollout/replaced_groups"] = len(left_out)
    for source, members in _grouped(episodes, lambda example: example.source).items():
        metrics |= _source_metrics(f"train/{source}", members)
    return metrics


def _source_metrics(prefix: str, episodes: Sequence[Episode]) -> Metrics:
    """Those of one source's episodes in a training step."""
    groups = defaultdict(list)
    for episode in episodes:
        # Each of a step's calls of `sample` numbers its groups from 0.
        groups[episode.group, id(episode.prompt.example)].append(episode)
    return {
        f"{prefix}/reward": fmean(_rewards(episodes) or [math.nan]),
        f"{prefix}/prompts": len(groups),
        f"{prefix}/signal": fmean(differ(_rewards(group)) for group in groups.values()),
        f"{prefix}/failed": sum(episode.score.failed for episode in episodes),
        f"{prefix}/unscored": sum(episode.unscored for episode in episodes),
        f"{prefix}/response_length": fmean(episode.tokens for episode in episodes),
        **_means(prefix, further_values(episodes, _SOURCE_NAMES)),
    }


def by_source(episodes: Sequence[Episode], prefix: str = "val") -> dict[str, list[Episode]]:
    """All as `val`, and each source's as `val/SOURCE`. So are a `data_source`'s, unless they are a whole source."""
    sources = _grouped(episodes, lambda example: example.source)
    for name, members in _grouped(episodes, lambda example: example.data_source).items():
        first, *others = {episode.prompt.example.source for episode in members}
        if others or len(members) < len(sources[str(first)]):
            sources.setdefault(name, members)
    return {prefix: list(episodes)} | {f"{prefix}/{name}": members for name, members in sources.items()}


def _grouped(episodes: Sequence[Episode], name_of: Callable[[Example], str | None]) -> dict[str, list[Episode]]:
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        if name := name_of(episode.prompt.example):
            groups.setdefault(name, []).append(episode)
    return groups


def validation_metrics(episodes: Sequence[Episode], dropped: int = 0, prefix: str = "val") -> Metrics:
    """`dropped` is the number of rows that don't fit the model's context."""
    metrics: Metrics = {}
    for name, members in by_source(episodes, prefix).items():
        metrics |= {
            f"{name}/reward": fmean(_rewards(members) or [math.nan]),
            f"{name}/scored": sum(episode.scored for episode in members),
            f"{name}/failed": sum(episode.score.failed for episode in members),
            f"{name}/unscored": sum(episode.unscored for episode in members),
            f"{name}/response_length": fmean(episode.tokens for episode in members),
            **_means(name, further_values(members, VALIDATION_NAMES)),
        }
    return metrics | {f"{prefix}/dropped": dropped}


def further_values(episodes: Sequence[Episode], taken: Sequence[str]) -> dict[str, list[float | None]]:
    """For each further number that the rewards returned, each episode's value. One of a `taken` name is `extra/NAME`.

    A failed episode counts as 0 in each rate that it lacks, or an accuracy would rise with the failures.
    """
    rates = _rates_by_source(episodes)
    values: dict[str, list[float | None]] = defaultdict(lambda: [None] * len(episodes))
    for index, episode in enumerate(episodes):
        if episode.unscored:
            continue
        numbers = episode.score.metrics
        if episode.score.failed:
            numbers = dict.fromkeys(rates.get(episode.prompt.example.source, ()), 0.0) | numbers
        for name, value in numbers.items():
            values[f"extra/{name}" if name in taken or name.startswith("pass@") else name][index] = value
    return dict(sorted(values.items()))


def _rates_by_source(episodes: Sequence[Episode]) -> dict[str | None, set[str]]:
    """The further numbers that are between 0 and 1 in every scored episode of a data source."""
    rates: dict[str | None, set[str]] = {}
    for episode in episodes:
        if episode.scored:
            names = {name for name, value in episode.score.metrics.items() if 0 <= value <= 1}
            source = episode.prompt.example.source
            rates[source] = rates.get(source, names) & names
    return rates


def _rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.score.reward for episode in episodes if episode.score.reward is not None]


def _means(prefix: str, values: Mapping[str, Sequence[float | None]]) -> Metrics:
    return {f"{prefix}/{name}": fmean(x for x in column if x is not None) for name, column in values.items()}
