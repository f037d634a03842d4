"""The parts of an algorithm, as pure functions of tensors."""

from rl_trainer.algorithms.advantages import grpo_advantages
from rl_trainer.algorithms.losses import PolicyLoss, token_weights

__all__ = ["PolicyLoss", "grpo_advantages", "token_weights"]
