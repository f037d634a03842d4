"""Episodes of several turns."""

from transformers import PreTrainedTokenizerBase

from rl_config import RolloutConfig
from rl_rollout.agent import AgentLoop
from rl_rollout.agents.endpoint_loop import EndpointLoop
from rl_rollout.agents.tool_loop import ToolLoop


def load_agent(
    config: RolloutConfig, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int], context_length: int | None
) -> AgentLoop:
    """The loop that the settings ask for. Loads and checks the user's code."""
    if config.agent:
        return EndpointLoop(config, tokenizer, stop_ids, context_length)
    if config.tools or config.environment:
        return ToolLoop(config, tokenizer, stop_ids, context_length)
    return AgentLoop(tokenizer)
