"""Scores and intervals, from episodes that are written out here."""

import math
import random
from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest

from rl_reward import Score
from rl_rollout import Rollout
from rl_trainer.data import Example
from rl_trainer.metrics import was_scored
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.estimates import Scoring, problem_key
from rl_trainer.sampling.failures import settle
from rl_trainer.sampling.intervals import mean_interval, rate_difference_interval, rate_interval
from rl_trainer.sampling.metrics import validation_metrics

FAILED = Score(None, error="raised", failed=True)


def example(prompt, answer="7", **row):
    return Example(prompt, answer, {"prompt": prompt, **row}, "a row")


def episodes(groups, examples=None):
    """For each row its samples' scores. A bare reward passes from 1 on."""
    examples = examples or [example(f"q{index}") for index in range(len(groups))]
    made = []
    for index, (row, group) in enumerate(zip(examples, groups, strict=True)):
        for given in group:
            score = given if isinstance(given, Score) else Score(given, passed=(given or 0) >= 1)
            made.append(Episode(SimpleNamespace(example=row), index, Rollout([]), score))
    return settle(made, by_group=False)


def interval(metrics, name):
    return [metrics[f"{name}/low"], metrics[f"{name}/high"]]


def test_pass_at_k_is_the_share_of_all_choices_of_k_samples_that_hold_a_pass():
    groups = [[1, 0, 0.99, None, 0, 2], [0] * 6, [0.7 + 0.2 + 0.1, 0, 0, 0, 0, 0], [1] * 6]
    passes = [[1, 0, 0, 0, 0, 1], [0] * 6, [1, 0, 0, 0, 0, 0], [1] * 6]
    found = Scoring(6, pass_reward=1).metrics(episodes(groups))
    for k in (1, 2, 4, 6):
        assert found[f"val/pass@{k}"] == pytest.approx(fmean(any(c) for row in passes for c in combinations(row, k)))


def test_neither_a_bonus_nor_a_failure_passes():
    assert Scoring().metrics(episodes([[Score(1.0)], [Score(0.9, passed=True)]]))["val/pass@1"] == 0.5
    found = Scoring(pass_reward=1).metrics(episodes([[5], [9], [FAILED], [FAILED]]))
    assert (found["val/reward"], found["val/pass@1"], found["val/failed"]) == (6, 0.5, 2)


def test_ratings_on_an_unknown_scale_give_no_pass_rate_until_one_is_named():
    rated = episodes([[Score(1.0, passed=True)], [Score(9.0, passed=None)]])
    assert "val/pass@1" not in Scoring().fitted_to(rated).metrics(rated)
    assert Scoring(pass_reward=8).fitted_to(rated).metrics(rated)["val/pass@1"] == 0.5


@pytest.mark.parametrize(("passes", "low", "high"), [(0, 0, 0.2775), (5, 0.2366, 0.7634), (10, 0.7225, 1)])
def test_the_interval_of_a_pass_rate_is_wilsons(passes, low, high):
    found = Scoring().metrics(episodes([[1]] * passes + [[0]] * (10 - passes)))
    assert interval(found, "val/pass@1") == pytest.approx([low, high], abs=1e-4)
    assert found["val/reward/low"] < found["val/reward/high"]


def test_intervals_narrow_with_prompts_and_not_with_copies_of_their_samples():
    rng = random.Random(0)
    rewards = [rng.gauss(3, 2) for _ in range(400)]
    expected = [fmean(rewards) + sign * 1.96 * 2 / math.sqrt(400) for sign in (-1, 1)]
    for copies in (1, 8):
        found = Scoring(copies).metrics(episodes([[Score(reward, {"own": reward})] * copies for reward in rewards]))
        assert interval(found, "val/reward") == interval(found, "val/own") == pytest.approx(expected, abs=0.02)
    assert math.isnan(Scoring(2).metrics(episodes([[1, 0], [None, None]]))["val/reward/low"])


def test_copies_of_ten_problems_give_the_intervals_of_ten():
    def scored(times):
        rows = [example(f"q{n % 10}", data_source="aime", extra_info={"index": n}) for n in range(10 * times)]
        return Scoring().metrics(episodes([[int(n % 10 < 3)] for n in range(10 * times)], rows))

    once, repeated = scored(1), scored(32)
    assert interval(repeated, "val/aime/pass@1") == pytest.approx([0.108, 0.603], abs=1e-3)
    assert interval(repeated, "val/reward") == pytest.approx(interval(once, "val/reward"))
    assert (repeated["val/problems"], repeated["val/scored"]) == (10, 320)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (example("q", "1"), example("q", "2"), False),
        (example("q", pictures_checksum="a"), example("q", pictures_checksum="b"), False),
        (example("q", None, id=1, extra_info={"index": 1}), example("q", None, id=2, extra_info={"index": 2}), True),
        (example("Play.", None, seed=1), example("Play.", None, seed=2), False),
        (example("", None, id=1), example("", None, id=2), False),
    ],
)
def test_which_rows_are_one_problem(first, second, same):
    assert (problem_key(first) == problem_key(second)) == same


def test_a_failure_lowers_an_accuracy_and_leaves_other_numbers_alone():
    rows = [example(f"q{n}", data_source=source) for n, source in enumerate("aaaab")]
    right = Score(1.0, {"acc": 1.0, "words": 40.0, "failed": 0.5, "pass@1": 1.0})
    found = validation_metrics(episodes([[right], [FAILED], [FAILED], [None], [1]], rows), dropped=3)
    assert (found["val/acc"], found["val/words"]) == (pytest.approx(1 / 3), 40)
    assert [found[f"val/{name}"] for name in ("scored", "failed", "unscored", "dropped")] == [2, 2, 1, 3]
    assert {"val/extra/failed", "val/extra/pass@1"} <= found.keys()


def test_a_validation_was_scored_unless_most_of_it_is_unscored():
    rows = [example(f"q{n}", data_source=source) for n, source in enumerate(["a/b"] * 3 + ["c"] * 3)]
    line = validation_metrics(episodes([[1], [None], [None], [1], [FAILED], [FAILED]], rows))
    names = ("val/reward", "val/c/reward", "val/a/b/reward", "val/absent")
    assert [was_scored(line, name) for name in names] == [True, True, False, False]


def test_pairing_finds_a_small_gain_that_the_two_intervals_hide():
    rng, rows = random.Random(0), [example(f"q{n}") for n in range(100)]
    before = [rng.gauss(0, 1) for _ in rows]
    after = [reward + rng.gauss(0.1, 0.05) for reward in before]
    new, old = episodes([[x] for x in after], rows), episodes([[x] for x in before[5:]], rows[5:])
    found = Scoring().differences(new, old)
    assert found["difference/reward"] == pytest.approx(fmean(after[5:]) - fmean(before[5:]))
    assert 0.08 < found["difference/reward/low"] < found["difference/reward/high"] < 0.12
    assert found["difference/problems"] == 95
    assert Scoring().metrics(new)["val/reward/low"] < Scoring().metrics(old)["val/reward/high"]


def test_three_wins_in_three_problems_prove_nothing():
    low, high = rate_difference_interval([[1.0]] * 3)
    assert low < 0.05 < high == 1


@pytest.mark.parametrize("copies", [lambda rng: 1, lambda rng: rng.choice([1, 1, 8])])
def test_each_interval_holds_the_truth_about_95_times_in_100(copies):
    rng, held = random.Random(0), [0, 0, 0]
    for _ in range(200):
        counts = [copies(rng) for _ in range(60)]
        cases = [
            (rate_interval([[float(rng.random() < 0.3)] * n for n in counts]), 0.3),
            (rate_difference_interval([rng.choices([1, 0, -1], [2, 7, 1]) * n for n in counts]), 0.1),
            (mean_interval([[rng.gauss(2, 1)] * n for n in counts]), 2),
        ]
        held = [count + (low <= truth <= high) for count, ((low, high), truth) in zip(held, cases, strict=True)]
    assert all(178 <= count <= 198 for count in held), held
