"""Reward models and judges that a run serves itself. Needs the `model` extra."""

from rl_reward.models.classifier import Classifier
from rl_reward.models.manager import check_models
from rl_reward.served import Served

__all__ = ["Classifier", "Served", "check_models"]
