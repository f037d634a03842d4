"""Reward functions run in worker processes with a time limit, and built-in graders."""

from rl_reward.loop import RewardLoop
from rl_reward.records import Sample, Score

__all__ = ["RewardLoop", "Sample", "Score"]
