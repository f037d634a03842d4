"""From a scored batch to updates of the critic and the actor, leaving out each pass whose result is known."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

import torch

from rl_config import LOSSES, Config, algorithm_parts, has_critic
from rl_controller import Batch
from rl_engines import LossFunction
from rl_trainer.algorithms import PolicyLoss, ValueLoss, advantages, gae, token_weights
from rl_trainer.algorithms.estimators import overlong_penalties
from rl_trainer.algorithms.losses import kl_estimate
from rl_trainer.algorithms.parts import episodes_of, row_counts
from rl_trainer.metrics import Metrics

if TYPE_CHECKING:
    from rl_trainer.session.models import TrainableModel
    from rl_trainer.session.session import Session

_INPUTS = ["prompt_ids", "response_ids", "loss_mask", "group_id"]
_FOR_VALUES = {"episode_id", "reward", "truncated", "penalties", "old_values"}


class Updater:
    """The update of the built-in RL algorithms. An adaptive KL weight is in the session's state."""

    def __init__(self, session: Session) -> None:
        self._session, self._config = session, session.config
        self._algorithm = algorithm_parts(session.config.algorithm)
        # The sampler's routes come with the batch. The trainer's own come from the pass for the old log-probs.
        self._records_routes = self._algorithm.routing_replay is True

    def update(self, batch: Batch, step: int) -> Metrics:
        session, algorithm = self._session, self._algorithm
        metrics: Metrics = {"rollout/staleness": max(step - 1 - v for spans in batch["versions"] for _, v in spans)}
        batch = with_length_penalty(batch, self._config)
        # While the critic warms up, the policy is still the reference.
        trains_actor = step > self._config.critic.warmup_steps
        if algorithm.teacher and trains_actor:
            batch = batch.with_tokens(teacher_logprobs=session.teacher.score(batch))
        if algorithm.kl_coef and trains_actor:
            batch = batch.with_tokens(ref_logprobs=session.reference.score(batch))
            if algorithm.kl_in == "reward":
                batch = self._with_kl_penalty(batch, metrics)
        if has_critic(self._config):
            batch = batch.with_tokens(old_values=session.critic.score(batch))
            metrics |= self._update_critic(batch.select([*_INPUTS, *_FOR_VALUES & {*batch.batch.keys()}]))
        batch = batch.with_tokens(advantages=advantages(batch, algorithm))
        if trains_actor:
            metrics |= self._update_actor(batch)
        return metrics

    def _with_kl_penalty(self, batch: Batch, metrics: Metrics) -> Batch:
        """Takes the KL off each token's reward. An adaptive weight then moves for the next step."""
        batch, algorithm = self._with_old_logprobs(batch), self._algorithm
        state = self._session.state if algorithm.kl_target else {}
        kl_coef = state.get("kl_coef", algorithm.kl_coef)
        kl = kl_estimate(batch.flat("old_logprobs"), batch.flat("ref_logprobs"), algorithm.kl_estimator)
        kl = torch.where(batch.flat("loss_mask"), kl, 0).double()
        mean = float(kl @ token_weights(batch, "seq-mean-token-mean"))
        batch = batch.with_tokens(penalties=kl_coef * kl)
        metrics |= {"actor/kl": mean, "actor/kl_coef": kl_coef}
        if algorithm.kl_target and math.isfinite(mean):
            error = min(max(mean / algorithm.kl_target - 1, -0.2), 0.2)
            state["kl_coef"] = kl_coef * (1 + error * min(len(batch) / algorithm.kl_horizon, 1))
        return batch

    def _update_critic(self, batch: Batch) -> Metrics:
        algorithm, mask = self._algorithm, batch.flat("loss_mask")
        parts = self._mini_batches(batch.with_tokens(returns=gae(batch, algorithm.gamma, algorithm.gae_lambda)[1]))
        totals = self._optimize(self._session.critic, parts, ValueLoss(algorithm))
        return {
            "critic/value": float(batch.flat("old_values")[mask].mean()),
            "critic/explained_variance": explained_variance(batch, algorithm.gamma),
            "critic/clip_fraction": totals["clipped"] / self._token_passes(parts),
        }

    def _update_actor(self, batch: Batch) -> Metrics:
        algorithm, parts = self._algorithm, self._mini_batches(batch)
        kl_in_loss = algorithm.kl_coef and algorithm.kl_in == "loss"
        token_passes = self._token_passes(parts)
        if algorithm.loss in LOSSES and not (kl_in_loss or algorithm.entropy_coef or algorithm.teacher):
            parts = [_rows_of(part, row_counts(part, part.flat("advantages") != 0) > 0) for part in parts]
        # The first update that changes the weights sees the old ones, so its own pass gives the old log-probs,
        # unless a later epoch needs them again.
        unscored = [index for index, part in enumerate(parts) if len(part) and "old_logprobs" not in part]
        first_needs_none = algorithm.epochs_per_step == 1 and not self._records_routes
        for index in unscored[1:] if first_needs_none else unscored:
            parts[index] = self._with_old_logprobs(parts[index])

        totals = self._optimize(self._session.actor, parts, PolicyLoss(algorithm), bool(algorithm.entropy_coef))
        means = {"logprob_gap": "rollout/logprob_gap"}
        if algorithm.correction != "none":
            means["capped"] = "rollout/capped_fraction"
        if algorithm.gap_masks:
            means["masked"] = "rollout/masked_fraction"
        if algorithm.entropy_coef:
            means["entropy"] = "actor/entropy"
        if algorithm.teacher:
            means["teacher_kl"] = "actor/teacher_kl"
        if kl_in_loss:
            means["kl"] = "actor/kl"
        metrics = {name: totals[key] / max(totals["tokens"], 1) for key, name in means.items()}
        metrics["actor/clip_fraction"] = totals["clipped"] / token_passes
        metrics["actor/trained_samples"] = samples = sum(map(len, parts))
        if algorithm.gap_masks:
            metrics["rollout/masked_sample_fraction"] = totals["masked_samples"] / max(
                samples * algorithm.epochs_per_step, 1
            )
        return metrics

    def _token_passes(self, parts: list[Batch]) -> int:
        """The policy tokens of all of a step's updates, and at least 1."""
        tokens = sum(int(part.flat("loss_mask").count_nonzero()) for part in parts)
        return max(tokens * self._algorithm.epochs_per_step, 1)

    def _optimize(
        self, model: TrainableModel, parts: list[Batch], loss: LossFunction, entropy: bool = False
    ) -> Counter[str]:
        """One update for each part in each epoch. Returns the sums of the loss function's metrics."""
        totals: Counter[str] = Counter()
        for part in parts * self._algorithm.epochs_per_step:
            totals.update(model.update(part, loss, entropy=entropy))
        return totals

    def _with_old_logprobs(self, batch: Batch) -> Batch:
        if self._records_routes:
            return self._session.actor.with_routes(batch, "old_logprobs")
        return batch.with_tokens(old_logprobs=self._session.actor.score(batch))

    def _mini_batches(self, batch: Batch) -> list[Batch]:
        """One batch of whole groups for each update, with token weights.

        Episodes that `mask_truncated` leaves out count in no weight. Rows left out later still do.
        """
        config, updates = self._config, self._algorithm.updates_per_step
        groups, place = batch["group_id"].unique(return_inverse=True)
        update_of_row = place * updates // len(groups)
        trained = torch.ones(len(batch), dtype=torch.bool)
        if self._algorithm.mask_truncated:
            trained = ~torch.isin(batch["episode_id"], batch["episode_id"][batch["truncated"]])
        parts = [_rows_of(batch, (update_of_row == update) & trained) for update in range(updates)]
        aggregation, new_tokens = self._algorithm.aggregation, config.rollout.max_new_tokens
        return [part.with_tokens(weights=token_weights(part, aggregation, new_tokens)) for part in parts]


def _rows_of(batch: Batch, chosen: torch.Tensor) -> Batch:
    """Without a copy if all are chosen."""
    return batch if chosen.all() else batch[chosen]


def with_length_penalty(batch: Batch, config: Config) -> Batch:
    """Takes DAPO's penalty for overlong episodes off their rewards."""
    (episode, first_rows), lengths = episodes_of(batch), torch.tensor(batch.lengths("response_ids"))
    longest = torch.zeros_like(first_rows).scatter_reduce(0, episode, lengths, "amax")[episode]
    penalties = overlong_penalties(longest, config.rollout.max_new_tokens, algorithm_parts(config.algorithm))
    rewards = batch["reward"] - penalties
    if "failed" in batch:
        # A penalty on the others must not lift a failure above them.
        groups = batch["group_id"].unique(return_inverse=True)[1]
        lowest = torch.full_like(rewards, math.inf).scatter_reduce(0, groups, rewards, "amin")[groups]
        rewards = torch.where(batch["failed"], lowest, rewards)
    return batch.with_columns(reward=rewards)


def explained_variance(batch: Batch, gamma: float) -> float:
    """Of the rewards that really followed each token. GAE's returns hold the critic's values, and flatter it."""
    errors, returns = (values[batch.flat("loss_mask")] for values in gae(batch, gamma, 1.0))
    return float(1 - errors.var() / returns.var()) if returns.max() > returns.min() + 1e-6 else math.nan
