"""Training engines: forward, backward, optimizer and checkpoints for one model. An engine knows no RL.

Users may rely on the names that the README and the manual show. The others are for the rl-stack packages.
"""

from rl_engines.base import Engine, LossFunction, TokenOutputs, checked_loss
from rl_engines.export import WeightsNotFinite
from rl_engines.fsdp.engine import FsdpEngine
from rl_engines.layout import DataParallel
from rl_engines.lora import install_adapter, write_peft_merged
from rl_engines.memory import EngineMemory
from rl_engines.registry import EngineRegistry
from rl_engines.routers import Routers
from rl_engines.schedule import learning_rate
from rl_engines.value_head import initial_value_head

__all__ = [
    "DataParallel",
    "Engine",
    "EngineMemory",
    "EngineRegistry",
    "FsdpEngine",
    "LossFunction",
    "Routers",
    "TokenOutputs",
    "WeightsNotFinite",
    "checked_loss",
    "initial_value_head",
    "install_adapter",
    "learning_rate",
    "write_peft_merged",
]
