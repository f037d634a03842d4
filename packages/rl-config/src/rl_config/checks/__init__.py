"""Rules that go beyond one value's type and bounds."""

from rl_config.checks.layout import check_layout, data_size
from rl_config.checks.reward import PLACEHOLDER, check_reward, placeholders
from rl_config.sections.vllm import check_vllm_temperature

__all__ = ["PLACEHOLDER", "check_layout", "check_reward", "check_vllm_temperature", "data_size", "placeholders"]
