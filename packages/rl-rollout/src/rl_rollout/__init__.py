"""Samplers (token ids in, token ids and log-probs out), and the agent loops in front of them.

Each name is imported on first use, since the processes that host the user's tools import this package without torch.

Users may rely on the names that the README and the manual show. The others are for the rl-stack packages,
as is `chat`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_config import SamplerCapabilities
    from rl_rollout.agent import AgentLoop, Rollout, Task, derive_seed, single_turn
    from rl_rollout.agents import load_agent
    from rl_rollout.base import Generation, Request, Sampler, SamplingParams
    from rl_rollout.contract import ReplicaPlan, SamplerServer, SamplerWorker
    from rl_rollout.environments.libraries import task_set_rows
    from rl_rollout.hosts.failure import Outage
    from rl_rollout.local.sampler import LocalSampler, rows_that_fit
    from rl_rollout.managed import ManagedSampler
    from rl_rollout.registry import SamplerRegistry
    from rl_rollout.routed import RoutedSampler
    from rl_rollout.template import ChatTemplate

_MODULES = {
    "AgentLoop": "rl_rollout.agent",
    "ChatTemplate": "rl_rollout.template",
    "Generation": "rl_rollout.base",
    "LocalSampler": "rl_rollout.local.sampler",
    "ManagedSampler": "rl_rollout.managed",
    "Outage": "rl_rollout.hosts.failure",
    "ReplicaPlan": "rl_rollout.contract",
    "Request": "rl_rollout.base",
    "Rollout": "rl_rollout.agent",
    "RoutedSampler": "rl_rollout.routed",
    "Sampler": "rl_rollout.base",
    "SamplerCapabilities": "rl_config",
    "SamplerRegistry": "rl_rollout.registry",
    "SamplerServer": "rl_rollout.contract",
    "SamplerWorker": "rl_rollout.contract",
    "SamplingParams": "rl_rollout.base",
    "Task": "rl_rollout.agent",
    "derive_seed": "rl_rollout.agent",
    "load_agent": "rl_rollout.agents",
    "rows_that_fit": "rl_rollout.local.sampler",
    "single_turn": "rl_rollout.agent",
    "task_set_rows": "rl_rollout.environments.libraries",
}
__all__ = [
    "AgentLoop",
    "ChatTemplate",
    "Generation",
    "LocalSampler",
    "ManagedSampler",
    "Outage",
    "ReplicaPlan",
    "Request",
    "Rollout",
    "RoutedSampler",
    "Sampler",
    "SamplerCapabilities",
    "SamplerRegistry",
    "SamplerServer",
    "SamplerWorker",
    "SamplingParams",
    "Task",
    "derive_seed",
    "load_agent",
    "rows_that_fit",
    "single_turn",
    "task_set_rows",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)
