"""Typed settings for rl-stack. Importing this package loads nothing heavy.

Users may rely on the names that the README and the manual show. The others are for the rl-stack packages,
as are `checks`, `storage` and `support`.
"""

from rl_config.algorithm import GROUP_ADVANTAGES, LOSSES, AlgorithmConfig, GapMaskConfig, algorithm_parts
from rl_config.backends import BACKENDS, ENTRY_POINTS, require_library
from rl_config.checks.rules import require, with_sampler
from rl_config.critic import critic_settings, has_critic
from rl_config.errors import ConfigError, renaming
from rl_config.keys import lookup, with_values
from rl_config.loading import load_config, load_stored
from rl_config.paths import HubDataset, hub_dataset, is_hub_model
from rl_config.roles import has_reference, has_sampler, is_offline
from rl_config.samplers import (
    DEFAULT_SAMPLER,
    GPU_SAMPLER,
    SAMPLERS,
    SamplerCapabilities,
    installed_sampler,
    sampler_capabilities,
)
from rl_config.schema import ClusterConfig, Config, TrainerConfig
from rl_config.sections.data import DataConfig, SourceConfig
from rl_config.sections.engine import CriticConfig, EngineConfig, FsdpOptions, OptimizerConfig
from rl_config.sections.local_sampler import LocalSamplerOptions
from rl_config.sections.megatron import MegatronOptions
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
from rl_config.sections.sandbox import SandboxConfig
from rl_config.serving import Serving, sampler_of, sampler_on, servings
from rl_config.sources import (
    episode_keys,
    named_sources,
    paths_of,
    reward_sources,
    source_configs,
    source_names,
    source_settings,
    source_weights,
)
from rl_config.storage.syntax import to_yaml
from rl_config.values import parse_options

__all__ = [
    "BACKENDS",
    "DEFAULT_SAMPLER",
    "ENTRY_POINTS",
    "GPU_SAMPLER",
    "GROUP_ADVANTAGES",
    "LOSSES",
    "SAMPLERS",
    "AlgorithmConfig",
    "ClusterConfig",
    "Config",
    "ConfigError",
    "CriticConfig",
    "DataConfig",
    "EngineConfig",
    "FsdpOptions",
    "GapMaskConfig",
    "HubDataset",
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
    "SamplerCapabilities",
    "SandboxConfig",
    "Serving",
    "SourceConfig",
    "TrainerConfig",
    "algorithm_parts",
    "critic_settings",
    "episode_keys",
    "has_critic",
    "has_reference",
    "has_sampler",
    "hub_dataset",
    "installed_sampler",
    "is_hub_model",
    "is_offline",
    "load_config",
    "load_stored",
    "lookup",
    "named_sources",
    "parse_options",
    "paths_of",
    "renaming",
    "require",
    "require_library",
    "reward_sources",
    "sampler_capabilities",
    "sampler_of",
    "sampler_on",
    "servings",
    "source_configs",
    "source_names",
    "source_settings",
    "source_weights",
    "to_yaml",
    "with_sampler",
    "with_values",
]
