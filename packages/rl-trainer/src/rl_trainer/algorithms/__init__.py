"""The parts of an algorithm, as pure functions of tensors."""

from rl_trainer.algorithms.advantages import gae, grpo_advantages, token_rewards, whiten
from rl_trainer.algorithms.losses import PolicyLoss, ValueLoss, token_weights

__all__ = ["PolicyLoss", "ValueLoss", "gae", "grpo_advantages", "token_rewards", "token_weights", "whiten"]
