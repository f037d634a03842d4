"""An episode that never reaches its environment's verdict can't gain by that."""

import pytest

from rl_reward import Score
from rl_rollout import Rollout
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.failures import settle


@pytest.mark.parametrize(("finished", "wanted"), [([-1.0, -0.5], -1), ([1.0, 1.0], 0), ([], 0)])
def test_it_earns_no_more_than_any_finished_one_of_its_group(finished, wanted):
    episodes = [Episode(None, 0, Rollout([]), Score(reward)) for reward in finished]
    episodes += [Episode(None, 1, Rollout([]), Score(-9.0)), Episode(None, 0, Rollout([], unfinished=True), Score(0.0))]
    assert [episode.score.reward for episode in settle(episodes, by_group=True)] == [*finished, -9, wanted]


def test_in_validation_it_earns_no_more_than_any_finished_one_of_all_prompts():
    episodes = [Episode(None, group, Rollout([]), Score(reward)) for group, reward in enumerate([1.0, -1.0])]
    episodes.append(Episode(None, 2, Rollout([], unfinished=True), Score(0.0)))
    assert [episode.score.reward for episode in settle(episodes, by_group=False)] == [1, -1, -1]
