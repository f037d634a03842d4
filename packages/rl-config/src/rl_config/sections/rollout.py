"""The settings of `rollout`."""

from dataclasses import dataclass
from typing import Any

from rl_config.fields import setting
from rl_config.sections.parallel import ParallelConfig
from rl_config.sections.sandbox import SandboxConfig


@dataclass(kw_only=True)
class RolloutConfig:
    backend: str = setting(
        "auto",
        "The sampler: `local`, `vllm`, `external`, or one that another package adds. "
        "`auto` is `vllm` on CUDA if it is installed, or for replicas of several devices, and otherwise `local`.",
    )
    samples_per_prompt: int = setting(8, "Samples drawn for each prompt; together they are a group.", at_least=1)
    max_new_tokens: int = setting(256, "Longer responses, all turns counted, are cut and flagged.", at_least=1)
    temperature: float = setting(1.0, "Sampling temperature; the trainer's log-probs use it too.", above=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this much mass.", above=0, at_most=1)
    top_k: int = setting(0, "Sample among this many of the likeliest tokens. 0: all.", at_least=0)
    min_p: float = setting(0.0, "Leave out tokens below this share of the likeliest one.", at_least=0, at_most=1)
    stop: list[str] = setting([], "Strings that end a response, with the token that completes one.")
    devices: int | None = setting(None, "Devices for sampling. Null or 0: as many as the actor has.", at_least=0)
    parallel: ParallelConfig = setting(ParallelConfig(), "Layout of one replica.")
    memory_fraction: float | None = setting(
        None,
        "Share of the device's total memory for the sampler's cache. Null: from what weights and training leave.",
        above=0,
        at_most=1,
    )
    options: dict[str, Any] = setting({}, "The backend's own settings.")
    urls: list[str] = setting([], "Addresses of external servers.")
    api_key_env: str | None = setting(None, "The name of the environment variable that holds those servers' key.")
    timeout_seconds: float = setting(600.0, "A replica with requests that does nothing for so long is stuck.", above=0)
    max_restarts: int = setting(3, "Restarts of a dead or stuck replica, within one step.", at_least=0)
    tools: list[str] = setting(
        [],
        "What the model may call: `python`, `file.py:function`, a `file.py`, a tool config, "
        "or MCP servers as a URL or a `.json` file.",
    )
    sandbox: SandboxConfig = setting(SandboxConfig(), "Where the tool `python` runs the model's programs.")
    environment: str | None = setting(
        None, "`file.py:Class` with `reset`, and `step` or methods that are tools; or an OpenEnv server's URL."
    )
    agent: str | None = setting(
        None, "`file.py:function` that runs an episode against an OpenAI-compatible URL; or `verifiers`."
    )
    max_turns: int = setting(8, "The most turns of the model in one episode.", at_least=1)
    tool_timeout_seconds: float = setting(
        60.0, "Time limit of a tool call, of an agent between turns, and of waiting for their server.", above=0
    )
    max_concurrent_episodes: int | None = setting(
        None, "The most environments or agents that are open at once. Null: no limit.", at_least=1
    )
