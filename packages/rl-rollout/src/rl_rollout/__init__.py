"""Samplers (token ids in, token ids and log-probs out), and the agent loops in front of them."""

from rl_rollout.agent import AgentLoop, Rollout, Task, derive_seed, single_turn
from rl_rollout.agents import load_agent
from rl_rollout.base import Generation, Request, Sampler, SamplingParams
from rl_rollout.local.sampler import LocalSampler

__all__ = [
    "AgentLoop",
    "Generation",
    "LocalSampler",
    "Request",
    "Rollout",
    "Sampler",
    "SamplingParams",
    "Task",
    "derive_seed",
    "load_agent",
    "single_turn",
]
