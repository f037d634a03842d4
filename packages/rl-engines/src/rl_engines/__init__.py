"""Training engines: forward, backward, optimizer and checkpoints for one model. An engine knows no RL."""

from rl_engines.base import Engine, LossFunction, TokenOutputs
from rl_engines.fsdp import FsdpEngine
from rl_engines.registry import EngineRegistry
from rl_engines.schedule import learning_rate

__all__ = ["Engine", "EngineRegistry", "FsdpEngine", "LossFunction", "TokenOutputs", "learning_rate"]
