"""The reference file holds seeded inputs, and what verl returned for them."""

import json
import random
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
import yaml

from rl_config import AlgorithmConfig, GapMaskConfig, load_config
from rl_config.algorithm import Aggregation, algorithm_parts
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer import algorithms
from rl_trainer.algorithms import PolicyLoss, ValueLoss, gae, token_weights
from rl_trainer.algorithms.estimators import overlong_penalties
from rl_trainer.algorithms.losses import kl_estimate
from rl_trainer.commands.from_verl import convert
from rl_trainer.data.order import Cursor
from rl_trainer.data.pools import Pool

REFERENCE = json.loads((Path(__file__).parent / "data" / "algorithm_reference.json").read_text())
INPUTS = {name: torch.tensor(values, dtype=torch.float64) for name, values in REFERENCE["inputs"].items()}
MASK = INPUTS["mask"].bool()
FACTORS = REFERENCE["token factors with ref_log_probs as the sampler's"]


def assert_matches(actual, wanted):
    torch.testing.assert_close(actual, torch.tensor(wanted, dtype=torch.float64), atol=1e-6, rtol=0)


def advantages(rewards, groups, episodes=None):
    columns = {"group_id": torch.tensor(groups), "episode_id": torch.tensor(episodes or range(len(groups)))}
    columns |= {"reward": torch.tensor(rewards, dtype=torch.float64), "loss_mask": [[True]] * len(groups)}
    return algorithms.advantages(Batch.from_dict(columns), AlgorithmConfig())


def loss_and_gradient(config, **changes):
    inputs = INPUTS | changes
    batch = Batch.from_dict({"response_ids": list(MASK.long()), "loss_mask": list(MASK)})
    batch = batch.with_tokens(
        weights=token_weights(batch, algorithm_parts(config).aggregation, max_new_tokens=7),
        advantages=inputs["loss_advantages"].flatten(),
        old_logprobs=inputs["old_log_probs"].flatten(),
        sampler_logprobs=inputs.get("sampler_log_probs", inputs["old_log_probs"]).flatten(),
        ref_logprobs=inputs["ref_log_probs"].flatten(),
    )
    logprobs = inputs["log_probs"].clone().requires_grad_()
    loss, metrics = PolicyLoss(config)(TokenOutputs(logprobs.flatten()), batch)
    loss.backward()
    return loss.detach(), logprobs.grad, metrics


@pytest.mark.parametrize("entry", [name for name in REFERENCE["advantages"] if not name.endswith("returns")])
def test_advantages_match_the_reference(entry):
    name = entry.split()[0]
    config = AlgorithmConfig(name="ppo", gamma=0.99) if name == "gae" else AlgorithmConfig(name=name)
    batch = gae_batch(list(MASK), list(INPUTS["old_values"]), INPUTS["score"])
    batch = batch.with_columns(group_id=INPUTS["group"].long(), greedy_reward=INPUTS["greedy_score"])
    assert_matches(algorithms.advantages(batch, config).view_as(MASK), REFERENCE["advantages"][entry])


@pytest.mark.parametrize("entry", [name for name in REFERENCE["policy_losses"] if not name.startswith("ppo")])
def test_the_other_losses_match_the_reference(entry):
    loss, gradient, _ = loss_and_gradient(AlgorithmConfig(name=entry.split()[0], clip_low=0.2, clip_high=0.28))
    assert_matches(loss, REFERENCE["policy_losses"][entry]["loss"])
    assert_matches(gradient, REFERENCE["policy_losses"][entry]["grad"])


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_stale_sample_is_clipped_around_the_steps_weights_and_weighted_for_the_samplers(level):
    drift = 0.8 * torch.randn(MASK.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * MASK
    importance = (drift if level == "token" else drift.sum(1, keepdim=True)).exp().expand_as(MASK)
    config = AlgorithmConfig(max_staleness=2, correction="auto" if level == "token" else level)
    _, gradient, metrics = loss_and_gradient(config, sampler_log_probs=INPUTS["old_log_probs"] - drift)
    torch.testing.assert_close(gradient, loss_and_gradient(AlgorithmConfig())[1] * importance.clamp(max=2))
    assert metrics["capped"] == (importance[MASK] > 2).sum() > 0


@pytest.mark.parametrize("entry", FACTORS)
def test_verls_rollout_correction_converts_to_masks_that_take_out_the_same_tokens(entry):
    text, notes = convert([f"algorithm.rollout_correction.{setting}" for setting in entry.split()])
    assert not any("rollout_correction" in note for note in notes)
    config, factors = load_config(yaml.safe_load(text)).algorithm, torch.tensor(FACTORS[entry])
    _, gradient, metrics = loss_and_gradient(config, sampler_log_probs=INPUTS["ref_log_probs"])
    torch.testing.assert_close(gradient, loss_and_gradient(AlgorithmConfig())[1] * factors)
    masked = MASK & (factors == 0)
    assert 0 < metrics["masked"] == masked.sum() < MASK.sum()
    assert metrics["masked_samples"] == masked.any(1).sum()


@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo"])
def test_a_masked_token_enters_no_term_and_the_others_keep_their_weights(loss):
    kept = MASK & ((INPUTS["old_log_probs"] - INPUTS["ref_log_probs"]).exp() <= 1.2)
    config = AlgorithmConfig(loss=loss, clip_low=0.5, clip_high=0.5, kl_coef=0.1, entropy_coef=0.1)
    batch = masked_batch().with_tokens(sampler_logprobs=INPUTS["ref_log_probs"].flatten())

    def result(config, batch):
        logprobs = INPUTS["log_probs"].flatten().clone().requires_grad_()
        total, metrics = PolicyLoss(config)(TokenOutputs(logprobs, logprobs.square()), batch)
        return total, torch.autograd.grad(total, logprobs), metrics["clipped"]

    masked = result(replace(config, gap_masks=[GapMaskConfig(low=0, high=1.2)]), batch)
    torch.testing.assert_close(masked, result(config, batch.with_tokens(loss_mask=kept.flatten())))
    assert 0 < kept.sum() < MASK.sum()


def test_the_overlong_penalty_rises_over_its_share_of_the_limit():
    lengths = torch.tensor([1, 80, 85, 100])
    assert overlong_penalties(lengths, 100, AlgorithmConfig(name="dapo")).tolist() == pytest.approx([0, 0, 0.25, 1])
    assert not overlong_penalties(lengths, 100, AlgorithmConfig()).any()


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_splitting_an_episode_leaves_the_tokens_weights(aggregation):
    whole = Batch.from_dict({"loss_mask": [[True] * 5, [True] * 2], "episode_id": torch.tensor([7, 3])})
    split = Batch.from_dict({"loss_mask": [[True] * 4, [True], [True] * 2], "episode_id": torch.tensor([7, 7, 3])})
    assert torch.equal(token_weights(split, aggregation, 9), token_weights(whole, aggregation, 9))


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_loss_and_gradient_match_the_reference(aggregation):
    wanted = REFERENCE["policy_losses"][f"ppo dual_clip=3 clip_low=0.2 clip_high=0.28 {aggregation}"]
    loss, gradient, metrics = loss_and_gradient(AlgorithmConfig(clip_high=0.28, aggregation=aggregation))
    assert_matches(loss, wanted["loss"])
    assert_matches(gradient, wanted["grad"])
    assert metrics["clipped"] == (gradient[MASK] == 0).sum()


@pytest.mark.parametrize("name", REFERENCE["kl"])
def test_kl_matches_the_reference(name):
    assert_matches(kl_estimate(INPUTS["log_probs"], INPUTS["ref_log_probs"], name) * MASK, REFERENCE["kl"][name])


@pytest.mark.parametrize("seed", range(10))
def test_shuffled_groups_of_unequal_size_get_what_each_gets_alone(seed):
    rng = random.Random(seed)
    groups, rewards = [rng.choice([3, 70, 11, -1]) for _ in range(14)], [rng.gauss(0, 1) for _ in range(14)]
    together = advantages(rewards, groups)
    for group in set(groups):
        rows = [row for row in range(14) if groups[row] == group]
        assert torch.equal(together[rows], advantages([rewards[row] for row in rows], [0] * len(rows)))


def test_a_group_of_one_or_of_equal_rewards_gets_exactly_zero():
    assert advantages([5.0, 0.1, 0.1, 0.1], [0, 1, 1, 1]).tolist() == [0, 0, 0, 0]


def test_an_episode_counts_once_however_it_is_split():
    whole, split = advantages([1, 0, 3], [0] * 3), advantages([1, 1, 1, 0, 3], [0] * 5, [0, 0, 0, 1, 2])
    assert torch.equal(split, whole[[0, 0, 0, 1, 2]])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_masked_places_change_no_loss_gradient_or_metric(poison):
    config = AlgorithmConfig(kl_coef=0.1)
    names = ("log_probs", "old_log_probs", "ref_log_probs", "loss_advantages")
    poisoned = loss_and_gradient(config, **{name: INPUTS[name].masked_fill(~MASK, poison) for name in names})
    torch.testing.assert_close(poisoned, loss_and_gradient(config), atol=0, rtol=0)


@pytest.mark.parametrize("shift", [200, -200])
@pytest.mark.parametrize("dual_clip", [3.0, None])
def test_a_huge_log_ratio_gives_a_finite_gradient(shift, dual_clip):
    config = AlgorithmConfig(kl_coef=0.1, dual_clip=dual_clip)
    loss, gradient, _ = loss_and_gradient(config, log_probs=INPUTS["log_probs"].float() + shift)
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize(("count", "size"), [(6, 2), (7, 3), (2, 5)])
def test_each_epoch_visits_each_prompt_once(count, size):
    def visits(*overrides):
        config = load_config(None, [f"trainer.prompts_per_step={size}", *overrides])
        cursor = Cursor(config, [Pool("", [None] * count)], {})
        return [index for step in range(1, 2 * count + 1) for index in cursor.take(step)]

    epochs = [tuple(visits()[start : start + count]) for start in range(0, 2 * count * size, count)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert len(set(epochs)) > 1
    assert visits("trainer.seed=1") != visits()
    assert visits("data.shuffle=false") == list(range(count)) * 2 * size


def gae_batch(mask, values, rewards):
    return Batch.from_dict({"response_ids": mask, "loss_mask": mask, "old_values": values, "reward": rewards})


def test_gae_matches_the_reference():
    _, returns = gae(gae_batch(list(MASK), list(INPUTS["old_values"]), INPUTS["score"]), 0.99, 0.95)
    wanted = REFERENCE["advantages"]
    assert_matches(returns.view_as(MASK), wanted["gae gamma=0.99 lambda=0.95 returns"])


@pytest.mark.parametrize("seed", range(8))
def test_gae_is_the_recursion_over_policy_tokens_whatever_lies_between(seed):
    rng = random.Random(seed)
    gamma, decay = rng.choice([1, 0.9]), rng.choice([0, 0.8, 1])
    mask = [[rng.random() < 0.6 for _ in range(rng.randint(1, 70))] for _ in range(5)] + [[False]]
    values = [torch.tensor([rng.gauss(0, 1) if own else torch.nan for own in row], dtype=torch.float64) for row in mask]
    rewards = [rng.randint(-3, 3) for _ in mask]
    wanted = []
    for row, row_values, reward in zip(mask, values, rewards, strict=True):
        own, following, running = [], 0, 0
        for is_policy, value in reversed(list(zip(row, row_values.tolist(), strict=True))):
            if is_policy:
                running = reward + gamma * following - value + gamma * decay * running
                following, reward = value, 0
            own.append(running if is_policy else 0)
        wanted += reversed(own)
    assert_matches(gae(gae_batch(mask, values, rewards), gamma, decay)[0], wanted)


def test_the_value_loss_matches_the_reference_whatever_is_masked():
    old, returns, values = (
        INPUTS[name].masked_fill(~MASK, torch.nan) for name in ("old_values", "loss_returns", "values")
    )
    batch = Batch.from_dict({"response_ids": list(MASK), "loss_mask": list(MASK), "old_values": list(old)})
    batch = batch.with_tokens(weights=token_weights(batch), returns=returns.flatten())
    loss, metrics = ValueLoss()(TokenOutputs(values=values.requires_grad_().flatten()), batch)
    loss.backward()
    wanted = REFERENCE["value_loss clip=0.5 token-mean"]
    assert_matches(loss.detach(), wanted["loss"])
    assert_matches(values.grad, wanted["grad"])
    assert metrics["clipped"] == ((values.grad == 0) & MASK).sum() > 0


def masked_batch(aggregation="token-mean"):
    batch = Batch.from_dict({"response_ids": list(MASK.long()), "loss_mask": list(MASK)})
    sources = {"advantages": "loss_advantages", "ref_logprobs": "ref_log_probs", "teacher_logprobs": "ref_log_probs"}
    sources |= {"old_logprobs": "old_log_probs", "sampler_logprobs": "log_probs"}
    sources |= {"old_values": "old_values", "returns": "loss_returns"}
    columns = {name: INPUTS[source].flatten() for name, source in sources.items()}
    return batch.with_tokens(weights=token_weights(batch, aggregation, 7), **columns)


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_the_kl_metric_is_the_sum_over_tokens_under_every_aggregation(aggregation):
    _, _, metrics = loss_and_gradient(AlgorithmConfig(kl_coef=0.1, aggregation=aggregation))
    assert float(metrics["kl"]) == pytest.approx(sum(map(sum, REFERENCE["kl"]["k3"])), abs=1e-4)
    assert metrics["tokens"] == MASK.sum()


@pytest.mark.parametrize("name", ["ppo", "gspo", "cispo", "value"])
def test_a_loss_reads_nothing_from_the_device_and_traces_whole(name):
    config = AlgorithmConfig(loss=name, kl_coef=0.1, entropy_coef=0.1, teacher="t", correction="sequence")
    config.gap_masks = [GapMaskConfig(level="seq-mean", high=1.2), GapMaskConfig(level="seq-any", measure="k3", high=1)]
    loss = ValueLoss() if name == "value" else PolicyLoss(config)
    scores, batch = INPUTS["log_probs"].flatten(), masked_batch()
    # A meta tensor has no values, so any read raises.
    blank = scores.to("meta")
    assert loss(TokenOutputs(blank, blank, blank), batch.to("meta"))[0].shape == ()

    outputs = TokenOutputs(scores, scores.abs(), scores)
    traced = torch.compile(loss.compute, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(traced(outputs, loss.inputs(batch)), loss(outputs, batch))


def test_a_users_loss_gets_only_the_policys_tokens(tmp_path):
    (tmp_path / "own.py").write_text("def loss(logprobs, sequences):\n    return logprobs * sequences, logprobs < -1\n")
    loss, batch = PolicyLoss(AlgorithmConfig(loss=f"{tmp_path}/own.py:loss")), masked_batch()
    total, metrics = loss(TokenOutputs(INPUTS["log_probs"].flatten()), batch)
    assert float(total) == pytest.approx(float((INPUTS["log_probs"] * torch.arange(len(MASK))[:, None])[MASK].mean()))
    assert metrics["clipped"] == (INPUTS["log_probs"][MASK] < -1).sum()
    assert not loss.traceable
