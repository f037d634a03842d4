"""The parts of an algorithm, as pure functions of tensors."""

from rl_trainer.algorithms.estimators import advantages, gae, whiten
from rl_trainer.algorithms.losses import PolicyLoss, ValueLoss, token_weights

__all__ = ["PolicyLoss", "ValueLoss", "advantages", "gae", "token_weights", "whiten"]
