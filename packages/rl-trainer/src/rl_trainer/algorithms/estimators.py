"""From rewards to advantages."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_config import AlgorithmConfig, algorithm_parts
from rl_controller import Batch
from rl_controller.columns import grouped
from rl_trainer.algorithms.parts import call_part, episodes_of, over_policy_tokens, policy_tokens
from rl_trainer.rounding import differ, levelled


def advantages(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """For each response token, by `config`'s estimator. Leave unscored rows out of the batch.

    It reads each row's `reward`, and the per-token column `penalties` if there is one. `gae` also reads `old_values`,
    and `remax` each row's `greedy_reward`. An episode counts once, however many rows it has. Rewards that
    differ only by rounding count as equal.
    """
    if not batch["reward"].isfinite().all():
        raise ValueError("A reward is not finite. Leave unscored rows out of the batch.")
    config, mask, batch = algorithm_parts(config), batch.flat("loss_mask"), _with_level_rewards(batch)
    lengths = torch.tensor(batch.lengths("loss_mask"), dtype=torch.long)
    episode, first_rows = episodes_of(batch)
    rewards = batch["reward"].double()[first_rows]
    if "penalties" in batch:
        rewards = rewards.index_add(0, episode.repeat_interleave(lengths), batch.flat("penalties").double(), alpha=-1)
    offered = {
        "rewards": rewards,
        "groups": batch["group_id"][first_rows],
        "lengths": torch.zeros_like(first_rows).index_add(0, episode, policy_tokens(batch)),
        "batch": batch,
        "config": config,
    }
    result = call_part(config.advantage, "advantage", _ESTIMATORS, offered)
    # Where each episode has a single token, the two shapes mean the same.
    if result.shape == rewards.shape:
        result = over_policy_tokens(batch, result[episode])
    elif result.shape == mask.shape:
        result = torch.where(mask, result.double(), 0)
    else:
        raise ValueError(
            f"algorithm.advantage returned the shape {tuple(result.shape)}, for {len(rewards)} episodes "
            f"with {len(mask)} response tokens."
        )
    always = config.advantage in ("reinforce_pp", "reinforce_pp_baseline")
    whitens = always or (config.advantage == "gae" and config.whiten_advantages)
    return whiten(result, mask) if whitens else result


def _with_level_rewards(batch: Batch) -> Batch:
    names = [name for name in ("reward", "greedy_reward") if name in batch]
    level = levelled([reward for name in names for reward in batch[name].tolist()])
    columns = torch.tensor(level, dtype=torch.float64).view(len(names), len(batch))
    return batch.with_columns(**dict(zip(names, columns, strict=True)))


def _within_groups(formula: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A group of one, or one whose rewards are all equal, gets exactly 0."""

    def estimate(rewards: Tensor, groups: Tensor) -> Tensor:
        @functools.cache  # Rewards of 0 or 1 give few different groups.
        def of_group(values: tuple[float, ...]) -> list[float]:
            in_group = torch.tensor(values, dtype=rewards.dtype)
            if in_group.max() > in_group.min():
                return formula(in_group - in_group.mean()).tolist()
            return [0.0] * len(values)

        values, members, result = rewards.tolist(), grouped(groups.tolist()), torch.zeros_like(rewards)
        estimates = [each for rows in members for each in of_group(tuple(values[row] for row in rows))]
        result[[row for rows in members for row in rows]] = torch.tensor(estimates, dtype=rewards.dtype)
        return result

    return estimate


def _returns(batch: Batch, gamma: float) -> Tensor:
    return gae(batch.with_tokens(old_values=torch.zeros(len(batch.flat("loss_mask")))), gamma, 1.0)[1]


_ESTIMATORS: dict[str, Callable[..., Any]] = {
    "grpo": _within_groups(lambda centred: centred / (centred.std() + 1e-6)),
    "dr_grpo": _within_groups(lambda centred: centred),
    "rloo": _within_groups(lambda centred: centred * len(centred) / (len(centred) - 1)),
    "reinforce_pp_baseline": _within_groups(lambda centred: centred),
    "reinforce_pp": lambda batch, config: _returns(batch, config.gamma),
    "remax": lambda batch: _returns(batch.with_columns(reward=batch["reward"] - batch["greedy_reward"]), 1.0),
    "gae": lambda batch, config: gae(batch, config.gamma, config.gae_lambda)[0],
}


def overlong_penalties(lengths: Tensor, max_new_tokens: int, config: AlgorithmConfig) -> Tensor:
    """0 up to the buffer, and from there rising to `overlong_penalty` at the full length."""
    buffer = float(algorithm_parts(config).overlong_buffer) * max_new_tokens
    if not buffer:
        return torch.zeros(len(lengths), dtype=torch.float64)
    return ((lengths.double() - max_new_tokens) / buffer + 1).clamp(0, 1) * config.overlong_penalty


def _token_rewards(batch: Batch) -> Tensor:
    """Each row's `reward` on its last policy token, less any `penalties`."""
    rewards, mask = torch.zeros(len(batch.flat("loss_mask")), dtype=torch.float64), batch.flat("loss_mask")
    counts = policy_tokens(batch)
    rewards[mask.nonzero()[counts.cumsum(0)[counts > 0] - 1, 0]] = batch["reward"].double()[counts > 0]
    return rewards - batch.flat("penalties") if "penalties" in batch else rewards


def gae(batch: Batch, gamma: float, gae_lambda: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns for each response token, from the columns `reward`, `old_values` and `penalties`.

    Only policy tokens are steps: tool output is passed over as if it weren't there, and gets 0.
    """
    mask, counts = batch.flat("loss_mask"), policy_tokens(batch)
    rewards, values = _token_rewards(batch)[mask], batch.flat("old_values")[mask].double()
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
    """Mean 0 and variance 1 where `mask` is true, and 0 elsewhere. Values that are all equal become 0."""
    chosen = values[mask]
    if len(chosen) < 2 or (chosen.isfinite().all() and not differ([chosen.min().item(), chosen.max().item()])):
        return torch.zeros_like(values)
    return torch.where(mask, (values - chosen.mean()) * (chosen.var() + 1e-8).rsqrt(), 0)
