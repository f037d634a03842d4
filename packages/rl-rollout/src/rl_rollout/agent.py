"""Agent loops, which turn a prompt into a trajectory through a sampler."""

import hashlib
from collections.abc import Mapping
from typing import Any

from rl_controller import Trajectory
from rl_rollout.base import Request, Sampler


def derive_seed(*parts: int | str) -> int:
    """A seed of its own for each combination, such as run seed, step and episode."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


async def single_turn(
    sampler: Sampler, request: Request, *, group_id: int, episode_id: int, row: Mapping[str, Any] | None = None
) -> Trajectory:
    """One response, all of it the policy's."""
    generation = await sampler.generate(request)
    return Trajectory(
        prompt_ids=list(request.prompt_ids),
        response_ids=generation.ids,
        loss_mask=[True] * len(generation.ids),
        logprobs=generation.logprobs,
        versions=generation.versions,
        finish_reason="stop" if generation.finish_reason == "stop" else "length",
        group_id=group_id,
        episode_id=episode_id,
        row=row or {},
    )
