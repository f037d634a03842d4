"""The reference file holds seeded inputs, and what verl returned for them."""

import json
import random
from pathlib import Path
from typing import get_args

import pytest
import torch

from rl_config import AlgorithmConfig, load_config
from rl_config.schema import Aggregation
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms import PolicyLoss, grpo_advantages, token_weights
from rl_trainer.algorithms.losses import kl_estimate
from rl_trainer.order import prompt_indices

REFERENCE = json.loads((Path(__file__).parent / "data" / "algorithm_reference.json").read_text())
INPUTS = {name: torch.tensor(values, dtype=torch.float64) for name, values in REFERENCE["inputs"].items()}
MASK = INPUTS["mask"].bool()


def assert_matches(actual, wanted):
    torch.testing.assert_close(actual, torch.tensor(wanted, dtype=torch.float64), atol=1e-6, rtol=0)


def advantages(rewards, groups, episodes=None):
    columns = {"group_id": torch.tensor(groups), "episode_id": torch.tensor(episodes or range(len(groups)))}
    return grpo_advantages(Batch.from_dict({"reward": torch.tensor(rewards, dtype=torch.float64), **columns}))


def loss_and_gradient(config, **changes):
    inputs = INPUTS | changes
    batch = Batch.from_dict({"response_ids": list(MASK.long()), "loss_mask": list(MASK)})
    batch = batch.with_tokens(
        weights=token_weights(batch, config.aggregation, max_new_tokens=7),
        advantages=inputs["loss_advantages"].flatten(),
        old_logprobs=inputs["old_log_probs"].flatten(),
        sampler_logprobs=inputs["old_log_probs"].flatten(),
        ref_logprobs=inputs["ref_log_probs"].flatten(),
    )
    logprobs = inputs["log_probs"].clone().requires_grad_()
    loss, metrics = PolicyLoss(config)(TokenOutputs(logprobs.flatten()), batch)
    loss.backward()
    return loss.detach(), logprobs.grad, metrics


def test_advantages_match_the_reference():
    actual = advantages(REFERENCE["inputs"]["score"], REFERENCE["inputs"]["group"])
    assert_matches(actual[:, None] * MASK, REFERENCE["advantages"]["grpo eps=1e-6"])


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
def test_loss_and_gradient_match_the_reference(aggregation):
    wanted = REFERENCE["policy_losses"][f"ppo dual_clip=3 clip_low=0.2 clip_high=0.28 {aggregation}"]
    loss, gradient, metrics = loss_and_gradient(AlgorithmConfig(clip_high=0.28, aggregation=aggregation))
    assert_matches(loss, wanted["loss"])
    assert_matches(gradient, wanted["grad"])
    assert metrics["clipped"] == (gradient[MASK] == 0).sum()


def test_kl_matches_the_reference():
    assert_matches(kl_estimate(INPUTS["log_probs"], INPUTS["ref_log_probs"]) * MASK, REFERENCE["kl"]["k3"])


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
        return [index for step in range(1, 2 * count + 1) for index in prompt_indices(config, count, step)]

    epochs = [tuple(visits()[start : start + count]) for start in range(0, 2 * count * size, count)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert len(set(epochs)) > 1
    assert visits("trainer.seed=1") != visits()
    assert visits("data.shuffle=false") == list(range(count)) * 2 * size
