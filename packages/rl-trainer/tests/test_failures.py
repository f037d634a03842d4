"""Failed, unscored and cut-off samples: what they earn, what they train, and when they stop a run."""

import random
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import torch

import tiny
from rl_config import AlgorithmConfig, load_config
from rl_controller import Batch
from rl_engines import FsdpEngine
from rl_reward import Score
from rl_trainer import TrainingError
from rl_trainer.algorithms import advantages
from rl_trainer.algorithms.update import with_length_penalty
from rl_trainer.rounding import differ
from rl_trainer.run.files import read_lines
from rl_trainer.sampling.episodes import Episode
from rl_trainer.sampling.experience import Experience
from rl_trainer.sampling.failures import settle, stop_cause

F = "failed"
ONE_STEP = ["trainer.steps=1", "data.val=[]", "rollout.samples_per_prompt=8"]
FINISHED = SimpleNamespace(unfinished=False)


def score(given):
    return Score(None, error="raised", failed=True) if given == F else Score(given)


def episodes(*groups):
    return [Episode(None, index, FINISHED, score(given)) for index, group in enumerate(groups) for given in group]


def rewards(*groups, by_group=True):
    return [episode.score.reward for episode in settle(episodes(*groups), by_group=by_group)]


@pytest.fixture
def seen(monkeypatch):
    """Each step's episodes, and the gradient of each update."""
    found = {"episodes": [], "gradients": []}
    experience_of, optimizer_step = Experience.of, FsdpEngine.optimizer_step

    def step(engine, lr):
        found["gradients"].append(torch.cat([gradient.flatten() for _, gradient in engine.named_gradients()]))
        return optimizer_step(engine, lr)

    monkeypatch.setattr(Experience, "of", lambda made: (found["episodes"].append(made), experience_of(made))[1])
    monkeypatch.setattr(FsdpEngine, "optimizer_step", step)
    return found


def plain_gradient(made, trained):
    """GRPO on plain transformers: every episode is in its baseline, and the `trained` ones in the loss."""
    model, losses = tiny.reference(tiny.model_path()), []
    for episode in filter(trained, made):
        group = [other.score.reward for other in made if other.group == episode.group]
        advantage = (episode.score.reward - fmean(group)) / (stdev(group) + 1e-6)
        (sample,) = episode.trajectories
        losses.append(-advantage * tiny.logprobs(model, sample.prompt_ids, sample.response_ids, 1.0))
    gradients = torch.autograd.grad(torch.cat(losses).mean(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def test_a_failure_takes_the_lowest_reward_or_one_less_if_the_others_are_equal():
    assert rewards([-0.5, F, -0.9, None], [1, 1, F], [4, F]) == [-0.5, -0.9, -0.9, None, 1, 1, 0, 4, 3]
    assert rewards([0.1 + 0.2, 0.3, F])[-1] == pytest.approx(-0.7)
    assert rewards([2, 5], [F, F, None]) == [2, 5, 2, 2, None]
    assert rewards([2], [5], [F], by_group=False) == [2, 5, 2]


def test_a_failed_greedy_sample_is_no_better_baseline_and_a_failure_never_beats_it():
    failed_baseline = settle([Episode(None, 0, FINISHED, score(x), greedy=score(F)) for x in (3, 5)], by_group=True)
    assert [episode.greedy.reward for episode in failed_baseline] == [3, 3]
    low_baseline = settle([Episode(None, 0, FINISHED, score(x), greedy=score(1)) for x in (3, 5, F)], by_group=True)
    assert low_baseline[-1].score.reward == 1


@pytest.mark.parametrize("seed", range(5))
def test_no_failure_outranks_a_scored_sample_of_its_group_even_after_the_overlong_penalty(seed):
    rng = random.Random(seed)
    groups = [[rng.choice([F, F, 0, 1, -3.5]) for _ in range(4)] for _ in range(20)]
    made = settle(episodes(*groups), by_group=True)
    assert settle(made, by_group=True) == made
    columns = {"reward": [float(e.score.reward) for e in made], "failed": [e.score.failed for e in made]}
    columns |= {"group_id": [e.group for e in made], "response_ids": [[1] * rng.randint(5, 10) for _ in made]}
    config = load_config(None, ["algorithm={name: dapo, overlong_penalty: 9}", "rollout.max_new_tokens=10"])
    batch = with_length_penalty(Batch.from_dict(columns), config)
    for rows in batch.groups():
        earned = batch["reward"][rows]
        assert (earned[batch["failed"][rows]] == earned.min()).all()


@pytest.mark.parametrize(
    ("group", "stops"),
    [([F, F], True), ([F, None], True), ([1, None, None], True), ([1, None], False), ([1, F, F, F], False)],
)
def test_a_step_stops_if_nothing_is_scored_or_most_is_unscored(group, stops):
    assert bool(stop_cause(episodes(group), "step 1")) == stops


def test_rounding_is_no_difference_and_a_small_difference_is_one():
    single = torch.tensor(0.3).item()
    assert not any(map(differ, ([0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0], [single, 0.3], [1e9 * (0.1 + 0.2), 3e8])))
    assert all(map(differ, ([1, 1.00001], [1e-9, 2e-9], [1e9, 1e9 + 1], [-1, 1])))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "remax", "reinforce_pp", "reinforce_pp_baseline"])
def test_rewards_that_differ_by_rounding_give_no_advantage(name):
    sums = torch.tensor([0.1 + 0.2, 0.3, 0.3] * 2, dtype=torch.float64)
    tokens = {"response_ids": [[1] * 3] * 6, "loss_mask": [[True] * 3] * 6}
    batch = Batch.from_dict(tokens | {"reward": sums, "greedy_reward": sums.flip(0), "group_id": [0] * 3 + [1] * 3})
    assert not advantages(batch, AlgorithmConfig(name=name)).any()


def test_a_reward_that_raises_trains_as_one_that_gives_the_least(run, project, seen, caplog, capsys):
    def raises(completion, answer):
        return 1 / ((len(completion) + int(answer)) % 2)

    first, last = run("trainer.steps=1", "rollout.samples_per_prompt=8", rewards=raises)
    lines = read_lines(project / "run" / "samples" / "step-000001.jsonl")
    failed = [line for line in lines if line["error"]]
    assert all(line["failed"] and line["reward"] == 0 and "ZeroDivisionError" in line["error"] for line in failed)
    assert 0 < len(failed) == last["reward/failed"] == 16 - 16 * last["reward/mean"]
    assert first["val/reward"] == pytest.approx(1 - first["val/failed"] / 3)
    wanted = plain_gradient(seen["episodes"][0], lambda episode: True)
    torch.testing.assert_close(seen["gradients"][0], wanted, atol=1e-4 * wanted.abs().max(), rtol=0)
    assert caplog.text.count("ZeroDivisionError") == 1
    assert f"failed {len(failed)}  " in capsys.readouterr().err


def test_a_step_that_is_mostly_unscored_is_written_and_stops_the_run(run, project):
    def rare(completions):
        return [1.0] + [float("nan")] * (len(completions) - 1)

    with pytest.raises(TrainingError, match=r"(?s)15 of the 16 samples of step 1 are unscored.*step-000001\.jsonl"):
        run(*ONE_STEP, rewards=rare)
    lines = read_lines(project / "run" / "samples" / "step-000001.jsonl")
    assert [line["reward"] for line in lines] == [1.0] + [None] * 15


def test_a_validation_that_is_mostly_unscored_reports_no_score(run, project):
    def rare(completions):
        return [1.0] + [None] * (len(completions) - 1)

    with pytest.raises(TrainingError, match="2 of the 3 samples of validation are unscored"):
        run("trainer.steps=1", rewards=rare)
    (written,) = (project / "run").glob("validation/*.jsonl")
    assert [line["reward"] for line in read_lines(written)] == [1.0, None, None]


def test_resampling_replaces_groups_whose_sums_differ_only_by_rounding(run):
    with pytest.raises(TrainingError, match="all samples got the same reward"):
        run(*ONE_STEP, "algorithm.resample_rounds=1", rewards=lambda completion: [0.3, 0.1 + 0.2][len(completion) % 2])


def test_cut_samples_count_in_the_baseline_and_not_in_the_loss(run, seen):
    (metrics,) = run(*ONE_STEP, "rollout.max_new_tokens=30", "algorithm.mask_truncated=true")
    (made,) = seen["episodes"]
    assert 0 < metrics["actor/trained_samples"] == sum(not episode.truncated for episode in made) < 16
    wanted = plain_gradient(made, lambda episode: not episode.truncated)
    torch.testing.assert_close(seen["gradients"][0], wanted, atol=1e-4 * wanted.abs().max(), rtol=0)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
def test_a_step_of_which_all_is_cut_and_masked_changes_nothing(run, name):
    settings = ["rollout.samples_per_prompt=2", "rollout.max_new_tokens=1", "rollout.temperature=0.1"]
    (metrics,) = run(*ONE_STEP, *settings, f"algorithm={{name: {name}, mask_truncated: true}}")
    assert metrics["response/truncated"] == 1
    assert metrics["actor/trained_samples"] == metrics["actor/grad_norm"] == metrics.get("critic/grad_norm", 0) == 0


def test_later_epochs_are_clipped_around_the_steps_first_weights(run, seen):
    (metrics,) = run(*ONE_STEP, "algorithm.epochs_per_step=2", "actor.optimizer={lr: 2e-2}")
    (made,) = seen["episodes"]
    first, second = seen["gradients"]
    wanted = plain_gradient(made, lambda episode: True)
    torch.testing.assert_close(first, wanted, atol=1e-4 * wanted.abs().max(), rtol=0)
    assert not torch.allclose(first, second)
    assert 0 < metrics["actor/clip_fraction"] < 0.5
    assert metrics["actor/trained_samples"] == 16
    assert metrics["rollout/logprob_gap"] < 1e-4
