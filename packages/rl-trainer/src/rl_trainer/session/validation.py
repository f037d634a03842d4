"""The validation that a run's config calls for: samples of `data.val` with their rewards, or SFT's and DPO's loss."""

from functools import partial
from typing import Any

from rl_controller import Batch
from rl_trainer.algorithms import dpo, sft
from rl_trainer.metrics import Metrics
from rl_trainer.sampling.feeds import Feed, SampledFeed
from rl_trainer.sampling.metrics import validation_metrics
from rl_trainer.session.lifecycle import Validation
from rl_trainer.session.session import Session


def built_in_validation(session: Session, feed: Feed) -> Validation | None:
    if not feed.has_validation:
        return None
    if isinstance(feed, SampledFeed):
        return partial(_of_samples, session, feed)
    validate = {"sft": sft.validate, "dpo": dpo.validate}[session.config.algorithm.name]
    return lambda step: (validate(session), [])


def _of_samples(session: Session, feed: SampledFeed, step: int) -> tuple[Metrics, list[dict[str, Any]]]:
    episodes = feed.validation_episodes(step)
    metrics = validation_metrics(episodes, feed.dropped_from_validation)
    if session.config.algorithm.teacher and session.config.trainer.mode != "rollout_only":
        batch = Batch.from_trajectories([trajectory for episode in episodes for trajectory in episode.trajectories])
        teacher = session.teacher.score(batch)
        metrics["val/teacher_kl"] = float((session.actor.score(batch) - teacher)[batch.flat("loss_mask")].mean())
    return metrics, [episode.record() for episode in episodes]
