"""From rewards to advantages."""

import torch
from torch import Tensor

from rl_controller import Batch


def grpo_advantages(batch: Batch) -> Tensor:
    """For each row, its `reward` minus its group's mean, over the group's standard deviation.

    An episode counts once, however many rows it has. A group of one, or one whose rewards are all equal, gets
    exactly 0. Leave unscored rows out of the batch.
    """
    rewards, episodes = batch["reward"].double(), batch["episode_id"].tolist()
    if not rewards.isfinite().all():
        raise ValueError("A reward is not finite. Leave unscored rows out of the batch.")
    advantages = torch.zeros_like(rewards)
    for rows in batch.groups():
        distinct = rewards[list({episodes[row]: row for row in rows}.values())]
        if distinct.max() > distinct.min():
            advantages[rows] = (rewards[rows] - distinct.mean()) / (distinct.std() + 1e-6)
    return advantages


def token_rewards(batch: Batch) -> Tensor:
    """Each row's `reward` on its last policy token, and 0 on every other response token."""
    rewards, mask = torch.zeros(len(batch.flat("loss_mask")), dtype=torch.float64), batch.flat("loss_mask")
    counts = _policy_tokens(batch)
    rewards[mask.nonzero()[counts.cumsum(0)[counts > 0] - 1, 0]] = batch["reward"].double()[counts > 0]
    return rewards


def gae(batch: Batch, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns for each response token, from the per-token columns `rewards` and `old_values`.

    Only policy tokens are steps: tool output is passed over as if it weren't there, and gets 0.
    """
    mask, counts = batch.flat("loss_mask"), _policy_tokens(batch)
    rewards, values = (batch.flat(name)[mask].double() for name in ("rewards", "old_values"))
    discounts = torch.full_like(values, gamma)
    discounts[counts.cumsum(0)[counts > 0] - 1] = 0
    sums, decay = rewards + discounts * values.roll(-1) - values, discounts * gae_lambda
    # Each round doubles the tokens that a sum covers, so a long row costs few rounds.
    span = 1
    while decay.any():
        sums, decay, span = sums + decay * sums.roll(-span), decay * decay.roll(-span), 2 * span
    spread = torch.zeros(len(mask), dtype=torch.float64)
    return spread.masked_scatter(mask, sums), spread.masked_scatter(mask, sums + values)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and variance 1 where `mask` is true, and 0 elsewhere. A single value becomes 0."""
    chosen = values[mask]
    if len(chosen) < 2:
        return torch.zeros_like(values)
    return torch.where(mask, (values - chosen.mean()) * (chosen.var() + 1e-8).rsqrt(), 0)


def _policy_tokens(batch: Batch) -> Tensor:
    return torch.tensor([int(row.sum()) for row in batch.rows("loss_mask")], dtype=torch.long)
