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
