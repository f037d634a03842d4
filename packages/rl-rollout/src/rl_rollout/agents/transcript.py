"""The ids of one conversation, which only ever grow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl_controller import Trajectory
from rl_rollout.agent import Messages, Task, derive_seed
from rl_rollout.agents.threads import Failure
from rl_rollout.base import Generation, Request


class Transcript:
    def __init__(self, task: Task, prompt_ids: Sequence[int], context_length: int | None) -> None:
        self._task, self._limit = task, task.params.max_new_tokens
        if context_length:
            self._limit = min(self._limit, context_length - len(prompt_ids))
        self.trajectory = Trajectory(
            prompt_ids=list(prompt_ids),
            response_ids=[],
            loss_mask=[],
            logprobs=[],
            versions=[],
            finish_reason="stop",
            group_id=task.group_id,
            episode_id=task.episode_id,
            row=task.row,
            media=task.media,
        )

    def request(self, observation: list[int], turn: int, continues: bool, at_most: int | None = None) -> Request | None:
        """For the turn after `observation`, if that leaves room for one."""
        history = self.trajectory.response_ids + observation
        if (room := self._limit - len(history)) < 1:
            return None
        params = replace(self._task.params, max_new_tokens=min(room, at_most or room))
        seed = derive_seed(self._task.seed, turn)
        return Request(self.trajectory.prompt_ids, params, seed, history, continues, self._task.media)

    def add(self, observation: list[int], generation: Generation) -> None:
        made = self.trajectory
        start = len(made.response_ids) + len(observation)
        made.versions += [(start + offset, version) for offset, version in generation.versions]
        made.response_ids += observation + generation.ids
        made.loss_mask += [False] * len(observation) + [True] * len(generation.ids)
        made.logprobs += [0.0] * len(observation) + generation.logprobs
        made.finish_reason = "stop" if generation.finish_reason == "stop" else "length"


def as_reward(value: Any, source: str) -> list[float]:
    """The number, or nothing for None."""
    if value is not None and not is_number(value):
        raise Failure(f"{source} gave the reward {value!r:.200}, which is not a finite number.")
    return [] if value is None else [float(value)]


def is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def own_text(messages: Messages) -> str:
    return "\n".join(
        message["content"] for message in messages if message["role"] == "assistant" and message["content"]
    )
