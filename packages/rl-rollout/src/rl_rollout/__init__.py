"""Samplers (token ids in, token ids and log-probs out), and the agent loops in front of them."""

from rl_config import SamplerCapabilities
from rl_rollout.agent import AgentLoop, Rollout, Task, derive_seed, single_turn
from rl_rollout.agents import load_agent
from rl_rollout.base import Generation, Request, Sampler, SamplingParams
from rl_rollout.contract import ReplicaPlan, SamplerServer, SamplerWorker
from rl_rollout.local.sampler import LocalSampler, rows_that_fit
from rl_rollout.managed import ManagedSampler
from rl_rollout.registry import SamplerRegistry
from rl_rollout.routed import RoutedSampler
from rl_rollout.template import ChatTemplate

__all__ = [
    "AgentLoop",
    "ChatTemplate",
    "Generation",
    "LocalSampler",
    "ManagedSampler",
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
]
