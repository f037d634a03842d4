"""The parts of an algorithm, as pure functions of tensors."""

from rl_trainer.algorithms.coupled import CoupledLoss, coupled_loss, row_sums
from rl_trainer.algorithms.estimators import advantages, gae, whiten
from rl_trainer.algorithms.losses import PolicyLoss, ValueLoss, token_weights

__all__ = [
    "CoupledLoss",
    "PolicyLoss",
    "ValueLoss",
    "advantages",
    "coupled_loss",
    "gae",
    "row_sums",
    "token_weights",
    "whiten",
]
