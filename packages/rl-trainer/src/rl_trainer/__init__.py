"""Reinforcement-learning post-training for Hugging Face language models. Importing this loads nothing heavy."""

from rl_trainer.api import train
from rl_trainer.data import Prompt
from rl_trainer.data.task import load_prompts
from rl_trainer.errors import Interrupted, TrainingError
from rl_trainer.sampling.evaluation import evaluate

__all__ = ["Interrupted", "Prompt", "TrainingError", "evaluate", "load_prompts", "train"]
