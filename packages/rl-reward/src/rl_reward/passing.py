"""Chooses the sources whose full marks make a pass, so that a bonus for format or length makes none."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence

from rl_config import ConfigError, RewardConfig
from rl_reward.conventions import Convention
from rl_reward.coverage import Coverage
from rl_reward.graders import compares_answers
from rl_reward.judges import Judge
from rl_reward.records import Sample
from rl_reward.sources import Source

_BONUS = re.compile(r"(?i)(?<!in)format|length|bonus|penalty|style|(?<![a-z])(?:len(?![a-z])|tag(?!g)|xml)")
_CORRECTNESS = re.compile(r"(?i)accura|correct(?!_?format)")
_GRADER, _READS_ANSWER, _EPISODE, _OTHER, _FORM = range(5)


def pass_sources(
    config: RewardConfig,
    names: Sequence[str],
    weights: Sequence[float],
    sources: Sequence[Source],
    conventions: Mapping[int, Convention],
    judges: Mapping[int, Judge],
    coverage: Coverage,
) -> Callable[[Sample], list[int]]:
    """Gives, for a sample, their places in `names`, which ends with the episode."""
    if config.pass_source is not None and config.pass_source not in names:
        raise ConfigError(f"reward.pass_source={config.pass_source} is none of the rewards: {', '.join(names)}.")

    def kind(index: int) -> int:
        if index < len(sources) and sources[index].is_built_in:
            return _GRADER if compares_answers(sources[index].label, sources[index].kwargs) else _FORM
        if (_BONUS.search(names[index]) and not _CORRECTNESS.search(names[index])) or weights[index] < 0:
            return _FORM
        if index in conventions:
            return _READS_ANSWER if conventions[index].reads_answer() else _OTHER
        return _READS_ANSWER if index in judges and "answer" in judges[index].needs else _OTHER

    ranks = [*((kind(index), -weight) for index, weight in enumerate(weights)), (_EPISODE, -1.0)]
    episode, named = len(weights), None if config.pass_source is None else names.index(config.pass_source)

    @functools.cache
    def graders(source: str | None, rewards_itself: bool) -> list[int]:
        asked = coverage.of(source)
        if named is not None and named in (*asked, episode):
            return [named]
        if rewards_itself:
            asked.append(episode)
        return [index for index in asked if ranks[index] == min(ranks[other] for other in asked)]

    return lambda sample: graders(sample.source, sample.reward is not None)


def full_marks(count: int, models: range, judges: Mapping[int, Judge]) -> list[float | None]:
    """The best score of each of `count` sources. None for a rating, of which a value above 1 needn't be the best."""
    ratings: dict[int, float | None] = dict.fromkeys(models)
    ratings |= {index: max(judge.config.scores.values(), default=None) for index, judge in judges.items()}
    return [ratings.get(index, 1.0) for index in range(count)]
