"""Typed settings for rl-stack. Importing this package loads nothing heavy."""

from rl_config.errors import ConfigError
from rl_config.schema import (
    AlgorithmConfig,
    ClusterConfig,
    Config,
    CriticConfig,
    DataConfig,
    EngineConfig,
    FsdpOptions,
    LocalSamplerOptions,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    RewardConfig,
    RewardFunctionConfig,
    RolloutConfig,
    TrainerConfig,
)

__all__ = [
    "AlgorithmConfig",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "CriticConfig",
    "DataConfig",
    "EngineConfig",
    "FsdpOptions",
    "LocalSamplerOptions",
    "LoraConfig",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RewardConfig",
    "RewardFunctionConfig",
    "RolloutConfig",
    "TrainerConfig",
]
