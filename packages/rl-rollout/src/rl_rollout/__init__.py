"""Samplers: token ids in, token ids and log-probs out."""

from rl_rollout.agent import derive_seed, single_turn
from rl_rollout.base import Generation, Request, Sampler, SamplingParams
from rl_rollout.local.sampler import LocalSampler

__all__ = ["Generation", "LocalSampler", "Request", "Sampler", "SamplingParams", "derive_seed", "single_turn"]
