"""Rules that go beyond one value's type and bounds."""

from rl_config.checks.features import check_features
from rl_config.checks.layout import check_layout, data_size
from rl_config.checks.reward import PLACEHOLDER, check_reward, placeholders
from rl_config.checks.rules import check as check_config
from rl_config.checks.sources import check_reward_sources
from rl_config.sections.vllm import check_vllm_temperature, vllm_arguments
from rl_config.serving import check_servers, check_serving

__all__ = [
    "PLACEHOLDER",
    "check_config",
    "check_features",
    "check_layout",
    "check_reward",
    "check_reward_sources",
    "check_servers",
    "check_serving",
    "check_vllm_temperature",
    "data_size",
    "placeholders",
    "vllm_arguments",
]
