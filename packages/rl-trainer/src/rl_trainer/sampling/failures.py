"""What a failed sample earns, and when failed or unscored samples stop a run."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rl_config.support.terminal import printable
from rl_reward import Score
from rl_trainer.errors import TrainingError
from rl_trainer.rounding import differ
from rl_trainer.sampling.episodes import Episode

log = logging.getLogger(__name__)


class UnusableSamples(TrainingError):
    """A step or a validation can't be used. Whoever owns the folder writes `records` as its samples file."""

    def __init__(self, message: str, kind: str, step: int, episodes: Sequence[Episode]) -> None:
        super().__init__(message)
        self.kind, self.step = kind, step
        self.records = [episode.record() for episode in episodes]


def failure_reward(others: Sequence[float]) -> float | None:
    """The lowest of the others' rewards, or 1 less if they are all equal. None if there are no others."""
    if not others:
        return None
    return min(others) if differ(others) else min(others) - 1


def settle(episodes: Sequence[Episode], *, by_group: bool) -> list[Episode]:
    """Gives each failed episode its reward, from the scored ones of its group, or else from all scored ones."""
    if not any(e.score.failed or e.greedy or e.rollout.unfinished for e in episodes):
        return list(episodes)
    episodes = _capped(episodes, by_group)
    earned = defaultdict(list)
    for episode in episodes:
        for score in episode.score, episode.greedy:
            if score and score.reward is not None and not score.failed:
                earned[episode.group].append(score.reward)
    overall = failure_reward([reward for rewards in earned.values() for reward in rewards])
    of_group = {group: failure_reward(rewards) for group, rewards in earned.items()} if by_group else {}

    def settled(score: Score, group: int) -> Score:
        return replace(score, reward=of_group.get(group, overall), passed=False) if score.failed else score

    def with_rewards(e: Episode) -> Episode:
        return replace(e, score=settled(e.score, e.group), greedy=e.greedy and settled(e.greedy, e.group))

    return [with_rewards(e) if e.score.failed or e.greedy else e for e in episodes]


def _capped(episodes: Sequence[Episode], by_group: bool) -> list[Episode]:
    """An episode that ran out before its environment's verdict earns no more than any of its peers that got one."""

    def peers(episode: Episode) -> int | None:
        return episode.group if by_group else None

    lowest: dict[int | None, float] = {}
    for episode in episodes:
        if episode.scored and (reward := episode.score.reward) is not None and not episode.rollout.unfinished:
            lowest[peers(episode)] = min(reward, lowest.get(peers(episode), reward))

    def capped(episode: Episode) -> Episode:
        if not episode.rollout.unfinished or (reward := episode.score.reward) is None:
            return episode
        return replace(episode, score=replace(episode.score, reward=min(reward, lowest.get(peers(episode), reward))))

    return [capped(episode) for episode in episodes]


def stop_cause(episodes: Sequence[Episode], occasion: str) -> str | None:
    """Why these episodes can't be used: none is scored, or more than half are unscored."""
    unscored = [episode for episode in episodes if episode.unscored]
    if not any(episode.scored for episode in episodes):
        counts = f"{len(episodes) - len(unscored)} failed and {len(unscored)} are unscored"
        return f"None of the {len(episodes)} samples of {occasion} got a reward: {counts}. {_commonest_error(episodes)}"
    if 2 * len(unscored) > len(episodes):
        return (
            f"{len(unscored)} of the {len(episodes)} samples of {occasion} are unscored, and the rest are too few "
            f"to go by. {_commonest_error(unscored)}"
        )
    return None


def _commonest_error(episodes: Sequence[Episode]) -> str:
    return Counter(episode.score.error or "" for episode in episodes).most_common(1)[0][0]


class FirstErrors:
    """Shows the first failure's traceback, and the first unscored sample's cause. Later ones are only counted."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, episodes: Sequence[Episode], occasion: str) -> None:
        kinds = {
            "failed, and rank no higher than any that was scored": [e for e in episodes if e.score.failed],
            "got no reward, and are left out": [e for e in episodes if e.unscored],
        }
        for kind, members in kinds.items():
            if members and kind not in self._shown:
                self._shown.add(kind)
                summary = f"{len(members)} of {len(episodes)} samples of {occasion} {kind}."
                cause = printable(members[0].score.error or "")
                log.warning("%s From here on such samples are only counted. %s", summary, cause)
