"""Training engines: forward, backward, optimizer and checkpoints for one model. An engine knows no RL."""

from rl_engines.base import Engine, LossFunction, TokenOutputs
from rl_engines.fsdp import FsdpEngine
from rl_engines.layout import DataParallel
from rl_engines.memory import EngineMemory
from rl_engines.registry import EngineRegistry
from rl_engines.schedule import learning_rate

__all__ = [
    "DataParallel",
    "Engine",
    "EngineMemory",
    "EngineRegistry",
    "FsdpEngine",
    "LossFunction",
    "TokenOutputs",
    "learning_rate",
]
