"""The order of the rows: shares of sources, curricula, and their state. No model is needed for these."""

import json
import math
import random
import sys
from collections import Counter

import pytest

from rl_config import load_config
from rl_trainer.data import Example
from rl_trainer.data.adaptive import Adaptive
from rl_trainer.data.order import Cursor
from rl_trainer.data.pools import Pool, pools_of


def mixture(sizes, weights, *overrides):
    """A config, its pools, and the source of each row."""
    sources = [{"path": f"s{number}.csv", "weight": weight} for number, weight in enumerate(weights)]
    config = load_config({"data": {"train": sources}}, overrides)
    names = [f"s{number}" for number, size in enumerate(sizes) for _ in range(size)]
    return config, pools_of(config, [Example("", None, {}, "", source_name=name) for name in names]), names


def rewards_of(row, step, chance, samples=8):
    rng = random.Random(f"{row} {step}")
    return [float(rng.random() < chance(row)) for _ in range(samples)]


def play(cursor, steps, chance, staleness=0):
    """Does what a run does with its cursor, and returns each step's rows."""
    drawn = []
    for step in steps:
        rows, *_ = [cursor.take(later) for later in range(step, step + staleness + 1)]
        cursor.record(
            step, [(row, rewards_of(row, step, chance)) for row in [*rows, *cursor.spares(step, 0, step % 2)]]
        )
        cursor.finish(step)
        drawn.append(rows)
    return drawn


def adaptive(count, size, *overrides):
    config = load_config(None, ["data.curriculum=adaptive", f"trainer.prompts_per_step={size}", *overrides])
    return Cursor(config, [Pool("", [None] * count)], {})


def test_without_weights_the_order_is_that_of_released_runs():
    config = load_config(None, ["trainer.prompts_per_step=3", "trainer.seed=4", "data.train=[{path: a.csv}, b.csv]"])
    examples = [Example("", None, {}, "", source_name=name) for name in "aaaaabb"]
    cursor = Cursor(config, pools_of(config, examples), {})
    wanted = [row for epoch in range(3) for row in random.Random(f"4 {epoch}").sample(range(7), 7)]
    assert [row for step in range(1, 8) for row in cursor.take(step)] == wanted
    assert cursor.spares(2, 3, 5) == random.Random("4 spare 2 3").choices(range(7), k=5)


@pytest.mark.parametrize("seed", range(30))
def test_each_step_and_the_whole_run_meet_the_shares_and_each_source_goes_by_epochs(seed):
    rng = random.Random(seed)
    count, size = rng.randint(2, 6), rng.choice([1, 2, 7, 10, 64])
    weights = [1, *(rng.choice([0, 0.01, 0.1, 0.7, 1, 2, 13]) for _ in range(count - 1))]
    sizes = [rng.randint(1, 30) for _ in weights]
    config, pools, names = mixture(sizes, weights, f"trainer.prompts_per_step={size}")
    cursor, visits = Cursor(config, pools, {}), Counter()
    for step in range(1, 101):
        rows = cursor.take(step)
        visits.update(rows)
        cursor.finish(step)
        assert len(rows) == size
        for pool, weight in zip(pools, weights, strict=True):
            quota, seen = size * weight / sum(weights), [visits[row] for row in pool.indices]
            assert math.floor(quota) <= sum(names[row] == pool.name for row in rows) <= math.ceil(quota)
            assert abs(sum(seen) - step * quota) < 1.5
            assert max(seen) - min(seen) <= 1


def test_the_updates_of_a_step_and_the_spares_get_their_shares_too():
    config, pools, names = mixture([5, 50, 9], [0.75, 0.25, 0], "trainer.prompts_per_step=16")
    cursor = Cursor(config, pools, {})
    drawn = [names[row] for row in cursor.take(1)]
    assert [drawn[start : start + 4].count("s1") for start in range(0, 16, 4)] == [1] * 4
    spares = Counter(names[row] for row in cursor.spares(1, 16, 2000))
    assert (spares["s0"], spares["s2"]) == (pytest.approx(1500, abs=80), 0)


@pytest.mark.parametrize("curriculum", ["null", "adaptive"])
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_cursor_made_anew_from_its_state_at_any_moment_draws_the_same(curriculum, staleness):
    config, pools, _ = mixture([23, 9], [2, 1], "trainer.prompts_per_step=5", f"data.curriculum={curriculum}")

    def chance(row):
        return [0, 0.1, 0.5, 1, 1][row % 5]

    unbroken, cursor = play(Cursor(config, pools, {}), range(1, 41), chance, staleness), Cursor(config, pools, {})
    for step in range(1, 41):
        if step % 3 == 0:
            # A step that drew, got its results and then failed.
            rows, *_ = [cursor.take(later) for later in range(step, step + staleness + 1)]
            cursor.record(step, [(row, [0, 1]) for row in rows])
        for _ in range(2):
            cursor = Cursor(config, pools, json.loads(json.dumps(cursor.state())))
        assert play(cursor, [step], chance, staleness) == [unbroken[step - 1]]


@pytest.mark.parametrize(("count", "size", "steps"), [(20, 8, 20), (20, 4, 30), (100, 8, 25), (10_000, 32, 100)])
@pytest.mark.parametrize("unsolved", [0.2, 0.5])
def test_with_four_in_five_solved_over_half_of_the_draws_go_to_the_rest(count, size, steps, unsolved):
    drawn = play(adaptive(count, size), range(1, steps + 1), lambda row: 1 if row % 5 else unsolved)
    assert sum(row % 5 == 0 for rows in drawn for row in rows) >= size * steps / 2


def test_a_prompt_that_was_solved_or_out_of_reach_is_found_again_when_that_changes():
    cursor, chances = adaptive(60, 8), [0.5] * 10 + [0] * 10 + [1] * 40
    first = Counter(row for rows in play(cursor, range(1, 201), chances.__getitem__) for row in rows)
    assert min(first[row] for row in range(10)) > max(first[row] for row in range(10, 20))
    assert min(first[row] for row in range(10, 20)) > max(first[row] for row in range(20, 60))
    assert min(first.values()) >= 2
    chances[:] = [1] * 10 + [0] * 9 + [0.5] + [1] * 39 + [0.5]
    later = Counter(row for rows in play(cursor, range(201, 401), chances.__getitem__) for row in rows)
    assert {row for row, _ in later.most_common(2)} == {19, 59}


def test_a_few_prompts_with_signal_are_not_drilled_while_there_are_new_ones():
    drawn = play(adaptive(96, 8), range(1, 11), lambda row: 1 if row % 8 else 0.5)
    assert len({row for rows in drawn for row in rows}) == 80


def test_only_the_best_reward_so_far_counts_as_solved_and_one_such_group_is_enough():
    curriculum = Adaptive(range(4), seed=0, shuffle=False)
    curriculum.update(1, curriculum.choose(1, 2), [[0, 0], [0, 0]])
    curriculum.update(2, curriculum.choose(2, 2), [[0, 1], [0, 1]])
    curriculum.update(3, [2, 3], [[1, 1], [0, 0]])
    assert curriculum.metrics() == {"learning": 0.25, "solved": 0.25, "unsolved": 0.5, "unseen": 0}


def test_where_every_prompt_gives_signal_none_is_repeated_before_the_others():
    cursor, drawn = adaptive(200, 10), []
    for step in range(1, 61):
        drawn += cursor.take(step)
        cursor.record(step, [(row, [0.1, 0.2]) for row in cursor.take(step)])
        cursor.finish(step)
    assert [sorted(drawn[start : start + 200]) for start in (0, 200, 400)] == [list(range(200))] * 3


def test_a_step_takes_no_more_lines_of_python_with_a_hundred_times_the_prompts():
    def lines(count):
        curriculum, counted = Adaptive(range(count), seed=0, shuffle=True), 0
        rows = curriculum.choose(1, count)
        curriculum.update(1, rows, [[1, row % 5 > 0] for row in rows])

        def trace(*_):
            nonlocal counted
            counted += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            rows = curriculum.choose(2, 32)
            curriculum.update(2, rows, [[0, 1]] * 32)
            curriculum.metrics()
        finally:
            sys.settrace(before)
        return counted

    assert lines(30_000) < 1.2 * lines(300)
