import math
import random
from itertools import combinations
from statistics import fmean

import pytest

from rl_trainer.evaluation import estimates


def test_pass_at_k_is_the_share_of_all_choices_of_k_samples_that_hold_a_pass():
    groups = [[1, 0, 0.99, None, 0, 2], [0] * 6, [0.7 + 0.2 + 0.1, 0, 0, 0, 0, 0], [1] * 6]
    passes = [[1, 0, 0, 0, 0, 1], [0] * 6, [1, 0, 0, 0, 0, 0], [1] * 6]
    expected = {f"pass@{k}": fmean(any(c) for own in passes for c in combinations(own, k)) for k in (1, 2, 4, 6)}
    assert {name: value for name, value in estimates(groups, 1).items() if "/" not in name} == pytest.approx(expected)


@pytest.mark.parametrize(("passes", "low", "high"), [(0, 0, 0.2775), (5, 0.2366, 0.7634), (10, 0.7225, 1)])
def test_the_interval_of_a_pass_rate_is_wilsons(passes, low, high):
    found = estimates([[1]] * passes + [[0]] * (10 - passes), 1)
    assert [found["pass@1/low"], found["pass@1/high"]] == pytest.approx([low, high], abs=1e-4)


def test_the_rewards_interval_narrows_with_prompts_and_not_with_copies_of_their_samples():
    rng = random.Random(0)
    rewards = [rng.gauss(3, 2) for _ in range(400)]
    for copies in (1, 8):
        found = estimates([[reward] * copies for reward in rewards], 1)
        expected = [fmean(rewards) + sign * 1.96 * 2 / math.sqrt(400) for sign in (-1, 1)]
        assert [found["reward/low"], found["reward/high"]] == pytest.approx(expected, abs=0.02)
    assert math.isnan(estimates([[1, 0], [None, None]], 1)["reward/low"])
