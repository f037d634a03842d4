"""From a scored batch to updates of the critic and the actor, leaving out each pass whose result is known."""

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch

from rl_config import LOSSES, Config, OptimizerConfig, algorithm_parts, critic_settings
from rl_controller import Batch, WorkerGroup
from rl_engines import LossFunction, learning_rate
from rl_trainer.algorithms import PolicyLoss, ValueLoss, advantages, gae, token_weights
from rl_trainer.algorithms.estimators import overlong_penalties
from rl_trainer.algorithms.losses import kl_estimate
from rl_trainer.algorithms.parts import episodes_of, row_counts
from rl_trainer.sampling.metrics import Metrics

log = logging.getLogger(__name__)

_STATE = "algorithm.json"
_INPUTS = ["prompt_ids", "response_ids", "loss_mask", "group_id"]
_FOR_VALUES = {"episode_id", "reward", "truncated", "penalties", "old_values"}


class Updater:
    """Apart from the engines' own, its only state is the KL's weight."""

    def __init__(self, config: Config, engines: Mapping[str, WorkerGroup]) -> None:
        self._config, self._algorithm, self._engines = config, algorithm_parts(config.algorithm), engines
        self._kl_coef = config.algorithm.kl_coef
        self.updates = 0
        """The optimizer steps that were begun in this process."""

    def update(self, batch: Batch, step: int) -> Metrics:
        metrics: Metrics = {"rollout/staleness": max(step - 1 - v for spans in batch["versions"] for _, v in spans)}
        batch = self._with_length_penalty(batch)
        # While the critic warms up, the policy is still the reference.
        actor_step = step - self._config.critic.warmup_steps
        if self._algorithm.teacher and actor_step > 0:
            batch = self._with_scores("teacher", batch, "teacher_logprobs")
        if self._algorithm.kl_coef and actor_step > 0:
            batch = self._with_scores("reference", batch, "ref_logprobs")
            if self._algorithm.kl_in == "reward":
                batch = self._with_kl_penalty(batch, metrics)
        if "critic" in self._engines:
            batch = self._with_scores("critic", batch, "old_values")
            metrics |= self._update_critic(batch.select([*_INPUTS, *_FOR_VALUES & {*batch.batch.keys()}]), step)
        batch = batch.with_tokens(advantages=advantages(batch, self._algorithm))
        if actor_step > 0:
            metrics |= self._update_actor(batch, actor_step)
        return metrics

    def teacher_kl(self, batch: Batch) -> float:
        """The mean over the policy's tokens of its log-prob minus the teacher's."""
        batch = self._with_scores("actor", self._with_scores("teacher", batch, "teacher"), "own")
        return float((batch.flat("own") - batch.flat("teacher"))[batch.flat("loss_mask")].mean())

    def save(self, checkpoint: Path) -> None:
        (checkpoint / _STATE).write_text(json.dumps({"kl_coef": self._kl_coef}))

    def load(self, checkpoint: Path) -> None:
        self._kl_coef = json.loads((checkpoint / _STATE).read_text())["kl_coef"]

    def _with_length_penalty(self, batch: Batch) -> Batch:
        (episode, first_rows), lengths = episodes_of(batch), torch.tensor(batch.lengths("response_ids"))
        longest = torch.zeros_like(first_rows).scatter_reduce(0, episode, lengths, "amax")[episode]
        penalties = overlong_penalties(longest, self._config.rollout.max_new_tokens, self._algorithm)
        rewards = batch["reward"] - penalties
        if "failed" in batch:
            # A penalty on the others must not lift a failure above them.
            groups = batch["group_id"].unique(return_inverse=True)[1]
            lowest = torch.full_like(rewards, math.inf).scatter_reduce(0, groups, rewards, "amin")[groups]
            rewards = torch.where(batch["failed"], lowest, rewards)
        return batch.with_columns(reward=rewards)

    def _with_kl_penalty(self, batch: Batch, metrics: Metrics) -> Batch:
        """Takes the KL off each token's reward. An adaptive weight then moves for the next step."""
        batch, algorithm = self._with_scores("actor", batch, "old_logprobs"), self._algorithm
        kl = kl_estimate(batch.flat("old_logprobs"), batch.flat("ref_logprobs"), algorithm.kl_estimator)
        kl = torch.where(batch.flat("loss_mask"), kl, 0).double()
        mean = float(kl @ token_weights(batch, "seq-mean-token-mean"))
        batch = batch.with_tokens(penalties=self._kl_coef * kl)
        metrics |= {"actor/kl": mean, "actor/kl_coef": self._kl_coef}
        if algorithm.kl_target and math.isfinite(mean):
            error = min(max(mean / algorithm.kl_target - 1, -0.2), 0.2)
            self._kl_coef *= 1 + error * min(len(batch) / algorithm.kl_horizon, 1)
        return batch

    def _update_critic(self, batch: Batch, step: int) -> Metrics:
        algorithm, mask = self._algorithm, batch.flat("loss_mask")
        parts = self._mini_batches(batch.with_tokens(returns=gae(batch, algorithm.gamma, algorithm.gae_lambda)[1]))
        optimizer, steps = critic_settings(self._config)[1].optimizer, self._config.trainer.steps
        metrics, totals = self._optimize("critic", parts, ValueLoss(algorithm), optimizer, step, steps)
        self._engines["critic"].rest()
        return metrics | {
            "critic/value": float(batch.flat("old_values")[mask].mean()),
            "critic/explained_variance": explained_variance(batch, algorithm.gamma),
            "critic/clip_fraction": totals["clipped"] / self._token_passes(parts),
        }

    def _update_actor(self, batch: Batch, step: int) -> Metrics:
        """`step` counts from the end of the critic's warm-up, as the actor's rate schedule does."""
        config, algorithm, parts = self._config, self._algorithm, self._mini_batches(batch)
        kl_in_loss = algorithm.kl_coef and algorithm.kl_in == "loss"
        token_passes = self._token_passes(parts)
        if algorithm.loss in LOSSES and not (kl_in_loss or algorithm.entropy_coef or algorithm.teacher):
            parts = [part[row_counts(part, part.flat("advantages") != 0) > 0] for part in parts]
        # The first update that changes the weights sees the old ones, so its own pass gives the old log-probs,
        # unless a later epoch needs them again.
        unscored = [index for index, part in enumerate(parts) if len(part) and "old_logprobs" not in part]
        first_needs_none = algorithm.epochs_per_step == 1 and not algorithm.routing_replay
        for index in unscored[1:] if first_needs_none else unscored:
            parts[index] = self._with_scores("actor", parts[index], "old_logprobs")

        steps = config.trainer.steps - config.critic.warmup_steps
        metrics, totals = self._optimize("actor", parts, PolicyLoss(algorithm), config.actor.optimizer, step, steps)
        means = {
            "logprob_gap": "rollout/logprob_gap",
            **({"capped": "rollout/capped_fraction"} if algorithm.correction != "none" else {}),
            **({"entropy": "actor/entropy"} if algorithm.entropy_coef else {}),
            **({"teacher_kl": "actor/teacher_kl"} if algorithm.teacher else {}),
            **({"kl": "actor/kl"} if kl_in_loss else {}),
        }
        metrics |= {name: totals[key] / max(totals["tokens"], 1) for key, name in means.items()}
        metrics["actor/clip_fraction"] = totals["clipped"] / token_passes
        metrics["actor/trained_samples"] = sum(map(len, parts))
        return metrics

    def _token_passes(self, parts: list[Batch]) -> int:
        """The policy tokens of all of a step's updates, and at least 1."""
        return max(sum(int(part.flat("loss_mask").sum()) for part in parts) * self._algorithm.epochs_per_step, 1)

    def _optimize(
        self, role: str, parts: list[Batch], loss: LossFunction, optimizer: OptimizerConfig, step: int, steps: int
    ) -> tuple[Metrics, Counter[str]]:
        """One update for each part in each epoch. Returns the role's metrics, and the sums of the loss function's."""
        engine, lr = self._engines[role], learning_rate(optimizer, step, steps)
        totals: Counter[str] = Counter()
        norms, entropy = [], role == "actor" and bool(self._algorithm.entropy_coef)
        for part in parts * self._algorithm.epochs_per_step:
            for share in engine.forward_backward(part, loss, entropy) if len(part) else []:
                totals.update(share)
            self.updates += 1
            norms.append(engine.optimizer_step(lr)[0])
        if not all(map(math.isfinite, norms)):
            log.warning("In the %s's step %d a gradient was not finite, and was not applied.", role, step)
        return {
            f"{role}/loss": totals["loss"] / len(norms),
            f"{role}/grad_norm": fmean(norms),
            f"{role}/lr": lr,
        }, totals

    def _with_scores(self, role: str, batch: Batch, name: str) -> Batch:
        """Adds the role's log-probs or values as the column `name`, and with the old log-probs any routes."""
        options = {"routes": True} if self._algorithm.routing_replay and name == "old_logprobs" else {}
        if role not in self._engines:
            role, options = "actor", {"adapter": False}
        engine = self._engines[role]
        scored: Batch = engine.score(batch.select(_INPUTS, {"media"} & {*batch.non_tensor_batch}, []), **options)
        # The critic's own update comes next, and so does the actor's unless the critic's comes between.
        if role in ("reference", "teacher") or (role == "actor" and "critic" in self._engines):
            engine.rest()
        scored = scored.rename("scores", name)
        return batch.with_columns(**{key: scored[key] for key in map(str, scored.batch.keys())})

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
        parts = [batch[(update_of_row == update) & trained] for update in range(updates)]
        aggregation, new_tokens = self._algorithm.aggregation, config.rollout.max_new_tokens
        return [part.with_tokens(weights=token_weights(part, aggregation, new_tokens)) for part in parts]


def explained_variance(batch: Batch, gamma: float) -> float:
    """Of the rewards that really followed each token. GAE's returns hold the critic's values, and flatter it."""
    errors, returns = (values[batch.flat("loss_mask")] for values in gae(batch, gamma, 1.0))
    return float(1 - errors.var() / returns.var()) if returns.max() > returns.min() + 1e-6 else math.nan
