"""From a scored batch to updates of the critic and the actor, leaving out each pass whose result is known."""

import json
import logging
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from rl_config import Config, OptimizerConfig, critic_settings
from rl_controller import Batch, WorkerGroup
from rl_engines import LossFunction, learning_rate
from rl_trainer.algorithms import PolicyLoss, ValueLoss, gae, grpo_advantages, token_rewards, token_weights, whiten
from rl_trainer.metrics import Metrics

log = logging.getLogger(__name__)

_STATE = "algorithm.json"


class Updater:
    """Apart from the engines' own, its only state is the KL's weight."""

    def __init__(self, config: Config, engines: Mapping[str, WorkerGroup]) -> None:
        self._config, self._algorithm, self._engines = config, config.algorithm, engines
        self._kl_coef = config.algorithm.kl_coef

    def update(self, batch: Batch, step: int) -> Metrics:
        metrics: Metrics = {"rollout/staleness": max(step - 1 - v for spans in batch["versions"] for _, v in spans)}
        batch = batch.with_tokens(rewards=token_rewards(batch))
        # While the critic warms up, the policy is still the reference.
        actor_step = step - self._config.critic.warmup_steps
        if self._algorithm.kl_coef and actor_step > 0:
            batch = batch.with_tokens(ref_logprobs=self._scores("reference", batch))
            if self._algorithm.kl_in == "reward":
                batch = self._with_kl_penalty(batch, metrics)

        if "critic" in self._engines:
            batch = self._with_gae(batch, metrics)
            metrics |= self._update_critic(batch, step)
        else:
            advantages = grpo_advantages(batch).repeat_interleave(torch.tensor(batch.lengths("response_ids")))
            batch = batch.with_tokens(advantages=advantages)
        return metrics | self._update_actor(batch, actor_step) if actor_step > 0 else metrics

    def save(self, checkpoint: Path) -> None:
        (checkpoint / _STATE).write_text(json.dumps({"kl_coef": self._kl_coef}))

    def load(self, checkpoint: Path) -> None:
        self._kl_coef = json.loads((checkpoint / _STATE).read_text())["kl_coef"]

    def _with_kl_penalty(self, batch: Batch, metrics: Metrics) -> Batch:
        """Takes the KL off each token's reward and each row's. An adaptive weight then moves for the next step."""
        batch, algorithm = batch.with_tokens(old_logprobs=self._scores("actor", batch)), self._algorithm
        kl = torch.where(batch.flat("loss_mask"), batch.flat("old_logprobs") - batch.flat("ref_logprobs"), 0).double()
        batch = batch.with_tokens(rewards=batch.flat("rewards") - self._kl_coef * kl)
        mean = float(kl @ token_weights(batch, "seq-mean-token-mean"))
        metrics |= {"actor/kl": mean, "actor/kl_coef": self._kl_coef}
        if algorithm.kl_target and math.isfinite(mean):
            error = min(max(mean / algorithm.kl_target - 1, -0.2), 0.2)
            self._kl_coef *= 1 + error * min(len(batch) / algorithm.kl_horizon, 1)
        return batch.with_columns(reward=torch.stack([row.sum() for row in batch.rows("rewards")]))

    def _with_gae(self, batch: Batch, metrics: Metrics) -> Batch:
        batch, mask = batch.with_tokens(old_values=self._scores("critic", batch)), batch.flat("loss_mask")
        advantages, returns = gae(batch, self._algorithm.gamma, self._algorithm.gae_lambda)
        metrics["critic/value"] = float(batch.flat("old_values")[mask].mean())
        metrics["critic/explained_variance"] = explained_variance(batch, self._algorithm.gamma)
        advantages = whiten(advantages, mask) if self._algorithm.whiten_advantages else advantages
        return batch.with_tokens(advantages=advantages, returns=returns)

    def _update_critic(self, batch: Batch, step: int) -> Metrics:
        optimizer, parts = critic_settings(self._config)[1].optimizer, self._mini_batches(batch)
        metrics, totals = self._optimize(
            "critic", parts, ValueLoss(self._algorithm), optimizer, step, self._config.trainer.steps
        )
        self._engines["critic"].rest()
        return metrics | {"critic/clip_fraction": totals["clipped"] / max(int(batch.flat("loss_mask").sum()), 1)}

    def _update_actor(self, batch: Batch, step: int) -> Metrics:
        """`step` counts from the end of the critic's warm-up, as the actor's rate schedule does."""
        config, parts = self._config, self._mini_batches(batch)
        tokens = int(batch.flat("loss_mask").sum())
        kl_in_loss = self._algorithm.kl_coef and self._algorithm.kl_in == "loss"
        if not kl_in_loss:
            parts = [part[[bool(row.any()) for row in part.rows("advantages")]] for part in parts]
        # The first update that changes the weights sees the old ones, so its own pass gives the old log-probs.
        for index in [index for index, part in enumerate(parts) if len(part) and "old_logprobs" not in part][1:]:
            parts[index] = parts[index].with_tokens(old_logprobs=self._scores("actor", parts[index]))

        steps = config.trainer.steps - config.critic.warmup_steps
        metrics, totals = self._optimize(
            "actor", parts, PolicyLoss(self._algorithm), config.actor.optimizer, step, steps
        )
        metrics |= {
            "actor/clip_fraction": totals["clipped"] / max(tokens, 1),
            "actor/trained_samples": sum(map(len, parts)),
            "rollout/logprob_gap": totals["logprob_gap"] / max(totals["tokens"], 1),
        }
        return metrics | {"actor/kl": totals["kl"] / len(parts)} if kl_in_loss else metrics

    def _optimize(
        self, role: str, parts: list[Batch], loss: LossFunction, optimizer: OptimizerConfig, step: int, steps: int
    ) -> tuple[Metrics, Counter[str]]:
        """One update for each part. Returns the role's metrics, and the sums of the loss function's."""
        engine, lr = self._engines[role], learning_rate(optimizer, step, steps)
        totals: Counter[str] = Counter()
        norms = []
        for part in parts:
            for share in engine.forward_backward(part, loss) if len(part) else []:
                totals.update(share)
            norms.append(engine.optimizer_step(lr)[0])
        if not all(map(math.isfinite, norms)):
            log.warning("In the %s's step %d a gradient was not finite, and was not applied.", role, step)
        return {
            f"{role}/loss": totals["loss"] / len(parts),
            f"{role}/grad_norm": fmean(norms),
            f"{role}/lr": lr,
        }, totals

    def _scores(self, role: str, batch: Batch) -> Tensor:
        engine = self._engines[role]
        scored: Batch = engine.score(batch.select(["prompt_ids", "response_ids", "loss_mask", "group_id"], [], []))
        # The critic's own update comes next, and so does the actor's unless the critic's comes between.
        if role == "reference" or (role == "actor" and "critic" in self._engines):
            engine.rest()
        return scored.flat("scores")

    def _mini_batches(self, batch: Batch) -> list[Batch]:
        """One batch of whole groups for each update, with token weights. Rows left out later still count in those."""
        config, updates = self._config, self._algorithm.updates_per_step
        update_of_row = batch["group_id"] // (config.trainer.prompts_per_step // updates)
        parts = [batch[update_of_row == update] for update in range(updates)]
        aggregation, new_tokens = self._algorithm.aggregation, config.rollout.max_new_tokens
        return [part.with_tokens(weights=token_weights(part, aggregation, new_tokens)) for part in parts]


def explained_variance(batch: Batch, gamma: float) -> float:
    """Of the rewards that really followed each token. GAE's returns hold the critic's values, and flatter it."""
    errors, returns = (values[batch.flat("loss_mask")] for values in gae(batch, gamma, 1.0))
    return float(1 - errors.var() / returns.var()) if returns.max() > returns.min() + 1e-6 else math.nan
