"""Episodes of several turns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_config import RolloutConfig
from rl_rollout.agent import AgentLoop
from rl_rollout.agents.endpoint_loop import EndpointLoop
from rl_rollout.agents.tool_loop import ToolLoop

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_agent(
    config: RolloutConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], context_length: int | None
) -> AgentLoop:
    """The loop that the settings ask for. Loads and checks the user's code."""
    if config.agent:
        return EndpointLoop(config, tokenizer, stop_ids, context_length)
    if config.tools or config.environment:
        return ToolLoop(config, tokenizer, stop_ids, context_length)
    return AgentLoop(tokenizer)
