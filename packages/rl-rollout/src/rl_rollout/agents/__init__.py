"""Episodes of several turns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_config import ConfigError, RolloutConfig
from rl_rollout.agent import AgentLoop

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_agent(
    config: RolloutConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], context_length: int | None
) -> AgentLoop:
    """The loop that the settings ask for. Loads and checks the user's code."""
    if config.tools or config.environment or config.agent:
        raise ConfigError("rollout.tools, rollout.environment and rollout.agent are not supported.")
    return AgentLoop(tokenizer, stop_ids)
