"""Reinforcement-learning post-training for Hugging Face language models. Importing this loads nothing heavy."""

from rl_trainer.api import train
from rl_trainer.data import Prompt
from rl_trainer.errors import Interrupted, TrainingError
from rl_trainer.eval_api import evaluate
from rl_trainer.task import load_prompts

__all__ = ["Interrupted", "Prompt", "TrainingError", "evaluate", "load_prompts", "train"]
