"""Reward models and judges that a run serves itself. Needs the `model` extra."""

from rl_reward.models.classifier import Classifier
from rl_reward.models.manager import RewardModelManager, Served, check_models

__all__ = ["Classifier", "RewardModelManager", "Served", "check_models"]
