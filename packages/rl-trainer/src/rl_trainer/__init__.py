"""Reinforcement-learning post-training for Hugging Face language models. Importing this loads nothing heavy."""

from rl_trainer.api import train
from rl_trainer.data import Prompt
from rl_trainer.data.rendering import load_prompts
from rl_trainer.errors import Interrupted, LoopError, TrainingError
from rl_trainer.sampling.evaluation import evaluate
from rl_trainer.sampling.rewards import score_episodes
from rl_trainer.session.session import Session

__all__ = [
    "Interrupted",
    "LoopError",
    "Prompt",
    "Session",
    "TrainingError",
    "evaluate",
    "load_prompts",
    "score_episodes",
    "train",
]
