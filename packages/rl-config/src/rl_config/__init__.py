"""Typed settings for rl-stack. Importing this package loads nothing heavy."""

from rl_config.algorithm import AlgorithmConfig
from rl_config.checks import require
from rl_config.errors import ConfigError
from rl_config.loading import load_config
from rl_config.megatron_options import MegatronOptions
from rl_config.schema import ClusterConfig, Config, TrainerConfig
from rl_config.sections.data import DataConfig
from rl_config.sections.engine import CriticConfig, EngineConfig, FsdpOptions, OptimizerConfig
from rl_config.sections.local_sampler import LocalSamplerOptions
from rl_config.sections.model import LoraConfig, ModelConfig
from rl_config.sections.parallel import ParallelConfig
from rl_config.sections.reward import (
    JudgeConfig,
    RewardConfig,
    RewardFunctionConfig,
    RewardModelConfig,
    RewardServiceConfig,
)
from rl_config.sections.rollout import RolloutConfig
from rl_config.syntax import to_yaml
from rl_config.values import parse_options

__all__ = [
    "AlgorithmConfig",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "CriticConfig",
    "DataConfig",
    "EngineConfig",
    "FsdpOptions",
    "JudgeConfig",
    "LocalSamplerOptions",
    "LoraConfig",
    "MegatronOptions",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "RewardConfig",
    "RewardFunctionConfig",
    "RewardModelConfig",
    "RewardServiceConfig",
    "RolloutConfig",
    "TrainerConfig",
    "load_config",
    "parse_options",
    "require",
    "to_yaml",
]
