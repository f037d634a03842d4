"""An episode with its score, and its line in a samples file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_controller import Trajectory
    from rl_reward import Score
    from rl_rollout import Rollout
    from rl_trainer.data import Prompt


@dataclass
class Episode:
    """It is scored, failed or unscored. A failed one gets its reward from `failures.settle`."""

    prompt: Prompt
    group: int
    rollout: Rollout
    score: Score
    kept: bool = True
    """False if its group was replaced, or has no baseline."""
    greedy: Score | None = None
    """For ReMax, the score of its prompt's greedy sample."""

    @property
    def scored(self) -> bool:
        return self.score.reward is not None and not self.score.failed

    @property
    def unscored(self) -> bool:
        return self.score.reward is None and not self.score.failed

    @property
    def trajectories(self) -> list[Trajectory]:
        return self.rollout.trajectories

    @property
    def tokens(self) -> int:
        return sum(len(trajectory.id_array) for trajectory in self.trajectories)

    @property
    def truncated(self) -> bool:
        return any(trajectory.truncated for trajectory in self.trajectories)

    def record(self) -> dict[str, Any]:
        """Its line in a samples file: what the model saw and wrote, and what that earned."""
        rollout = self.rollout
        record = {
            "group": self.group,
            "source": self.prompt.example.source,
            "prompt": self.prompt.prompt if rollout.opening is None else rollout.opening,
            "completion": rollout.completion,
            "answer": self.prompt.example.answer,
            "reward": self.score.reward,
            "metrics": self.score.metrics,
            "tokens": self.tokens,
            "finish_reason": "length" if self.truncated else "error" if rollout.error else "stop",
            "error": self.score.error,
        }
        if rollout.reply not in (None, rollout.completion):
            record["reply"] = rollout.reply
        if len(rollout.messages) > 1 or any(message.get("tool_calls") for message in rollout.messages):
            record["messages"] = rollout.messages
        if self.score.failed:
            record["failed"] = True
        if not self.kept:
            record["kept"] = False
        return record
