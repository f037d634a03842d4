"""Scores samples with functions in worker processes, built-in graders, reward models, judges and services.

Users may rely on the names that the README and the manual show. The others are for the rl-stack packages.
"""

from rl_config.support.sandbox import SandboxError, open_sandbox
from rl_reward.loop import RewardLoop
from rl_reward.records import Sample, Score, asked, text_of
from rl_reward.served import Replicas

__all__ = ["Replicas", "RewardLoop", "Sample", "SandboxError", "Score", "asked", "open_sandbox", "text_of"]
