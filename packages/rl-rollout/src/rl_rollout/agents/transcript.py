"""The ids of one conversation, which only ever grow, and the record of a whole episode."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_controller import Routes, Trajectory
from rl_rollout.agent import Rollout, Task, derive_seed
from rl_rollout.base import Generation, Request, SamplingParams
from rl_rollout.hosts.failure import Failure
from rl_rollout.reading import Turn


class Transcript:
    def __init__(self, task: Task, prompt_ids: Sequence[int], context_length: int | None) -> None:
        self._task, self._prompt_ids, self._limit = task, list(prompt_ids), task.params.max_new_tokens
        if context_length:
            self._limit = min(self._limit, context_length - len(prompt_ids))
        self._ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._masks: list[NDArray[np.bool_]] = []
        self._logprobs: list[NDArray[np.float32]] = []
        self._versions: list[tuple[int, int]] = []
        self._routes: list[Routes] = []
        self.cut = False
        """Whether a limit ended the last turn."""

    @property
    def room(self) -> int:
        """How many more ids it may have."""
        return self._limit - len(self._ids)

    def request(
        self, observation: list[int], params: SamplingParams, turn: int, continues: bool, at_most: int | None = None
    ) -> Request | None:
        """For the turn after `observation`, if that leaves room for one."""
        if (room := self.room - len(observation)) < 1:
            return None
        params = replace(params, max_new_tokens=min(room, at_most or room))
        seed, history = derive_seed(self._task.seed, turn), self._ids.tolist() + observation
        routed = sum(map(len, self._routes))
        return Request(self._prompt_ids, params, seed, history, continues, self._task.media, routes_from=routed)

    def add(self, observation: list[int], generation: Generation) -> None:
        start, shown = len(self._ids) + len(observation), len(observation)
        self._versions += [(start + offset, version) for offset, version in generation.versions]
        self._ids = np.concatenate([self._ids, np.asarray(observation, np.int64), generation.id_array])
        self._masks.append(np.arange(shown + len(generation.id_array)) >= shown)
        self._logprobs += [np.zeros(shown, np.float32), generation.logprob_array]
        if generation.routes is not None:
            self._routes.append(generation.routes)
        self.cut = generation.finish_reason != "stop"

    def trajectory(self, truncated: bool) -> Trajectory:
        """It needs one turn or more."""
        return Trajectory(
            prompt_ids=self._prompt_ids,
            response_ids=self._ids,
            loss_mask=np.concatenate(self._masks),
            logprobs=np.concatenate(self._logprobs),
            versions=list(self._versions),
            finish_reason="length" if truncated else "stop",
            group_id=self._task.group_id,
            episode_id=self._task.episode_id,
            row=self._task.row,
            media=self._task.media,
            routes=np.concatenate(self._routes) if self._routes else None,
        )


def rollout_of(
    trajectories: list[Trajectory], turns: list[Turn], key: str, failure: Failure | None, **more: Any
) -> Rollout:
    """`key` is the setting that names the code which may have failed."""

    def joined(part: str) -> str:
        return "\n".join(filter(None, (getattr(turn, part) for turn in turns)))

    # What earlier turns said is no answer if the model was still thinking at the end.
    reply = "" if turns and turns[-1].thinking and not turns[-1].reply else joined("reply")
    rollout = Rollout(trajectories, joined("text"), thinking=joined("thinking"), reply=reply, **more)
    if failure:
        rollout.error, rollout.reward = f"{key} failed. {failure.detail}", None
        rollout.outage = failure.outage
    return rollout
