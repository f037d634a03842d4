"""Episodes of several turns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from rl_config import ConfigError, DataConfig, RolloutConfig
from rl_rollout.agent import AgentLoop
from rl_rollout.agents.endpoint_loop import EndpointLoop
from rl_rollout.agents.tool_loop import ToolLoop
from rl_rollout.environments.libraries import TaskSets
from rl_rollout.template import ChatTemplate


def load_agent(
    config: RolloutConfig,
    tokenizer: PreTrainedTokenizerBase,
    stop_ids: frozenset[int],
    context_length: int | None,
    *,
    data: DataConfig | None = None,
    vocab_size: int | None = None,
    tools: Sequence[Callable[..., Any] | str] = (),
    environment: Callable[[], Any] | Mapping[str, Callable[[], Any]] | str | None = None,
    agent: Callable[..., Any] | str | None = None,
) -> AgentLoop:
    """The loop that the settings ask for. It loads and checks the user's code in a host process, which `close` ends.

    `data` has the settings for the chat template, and `vocab_size` is the number of rows of the model's embedding.
    `tools` are offered after those of `config`. `environment` and `agent` stand in place of those settings. Objects
    are copied to the host, so what they change there isn't seen here.
    """
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise ConfigError(f"`tools` must be a list of functions, not {tools!r:.80}.")
    entries: dict[str, Any] = {f"rollout.tools.{index}": name for index, name in enumerate(config.tools)}
    entries |= {f"tools[{index}]": _checked(tool, f"tools[{index}]") for index, tool in enumerate(tools)}
    environment = _either("environment", environment, config.environment)
    agent = _either("agent", agent, config.agent)
    template = ChatTemplate(tokenizer, stop_ids, data, vocab_size)
    if agent is not None:
        if entries or environment is not None:
            raise ConfigError("An agent runs its own tools, so it can't be used with tools or an environment.")
        if data and data.system_prompt:
            raise ConfigError("data.system_prompt would be ignored: an agent writes its own messages. Put it there.")
        return EndpointLoop(config, template, context_length, TaskSets.of(data, agent, config.max_turns) or agent)
    if entries or environment is not None:
        return ToolLoop(config, template, context_length, entries, environment)
    return AgentLoop(tokenizer, template)


def _either(name: str, given: Any, setting: str | None) -> Any:
    if given is None:
        return setting or None
    if setting:
        raise ConfigError(f"Both `{name}` and rollout.{name}={setting} are given. Leave one out.")
    if name == "environment" and isinstance(given, Mapping) and given:
        return {key: _checked(factory, f"environment[{key!r}]") for key, factory in given.items()}
    return _checked(given, f"`{name}`")


def _checked(given: Any, what: str) -> Any:
    if callable(given) or isinstance(given, str):
        return given
    advice = " Each episode needs a new one, so pass its class." if hasattr(given, "reset") else ""
    raise ConfigError(f"{what} must be a function or a class, not {given!r:.80}.{advice}")
