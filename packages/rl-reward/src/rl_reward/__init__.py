"""Scores samples with functions in worker processes, built-in graders, reward models, judges and services."""

from rl_reward.loop import RewardLoop
from rl_reward.records import Sample, Score, asked, text_of

__all__ = ["RewardLoop", "Sample", "Score", "asked", "text_of"]
