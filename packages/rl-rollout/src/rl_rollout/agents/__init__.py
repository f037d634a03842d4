"""Episodes of several turns."""

from transformers import PreTrainedTokenizerBase

from rl_config import DataConfig, RolloutConfig
from rl_rollout.agent import AgentLoop
from rl_rollout.agents.endpoint_loop import EndpointLoop
from rl_rollout.agents.tool_loop import ToolLoop
from rl_rollout.template import ChatTemplate


def load_agent(
    config: RolloutConfig,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: frozenset[int],
    context_length: int | None,
    *,
    data: DataConfig | None = None,
    vocab_size: int | None = None,
) -> AgentLoop:
    """The loop that the settings ask for. Loads and checks the user's code.

    `data` has the settings for the chat template, and `vocab_size` is the number of rows of the model's embedding.
    """
    template = ChatTemplate(tokenizer, stop_ids, data, vocab_size)
    if config.agent:
        return EndpointLoop(config, template, context_length)
    if config.tools or config.environment:
        return ToolLoop(config, template, context_length)
    return AgentLoop(tokenizer, template)
