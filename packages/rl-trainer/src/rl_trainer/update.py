"""From scored episodes to updates of the actor, leaving out each pass whose result is known."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from statistics import fmean

import torch

from rl_config import Config
from rl_controller import Batch, WorkerGroup
from rl_engines import learning_rate
from rl_trainer.algorithms import PolicyLoss, grpo_advantages, token_weights
from rl_trainer.metrics import Metrics

log = logging.getLogger(__name__)


def update(config: Config, batch: Batch, step: int, engines: Mapping[str, WorkerGroup]) -> Metrics:
    actor, reference = engines["actor"], engines.get("reference")
    staleness = max(step - 1 - version for spans in batch["versions"] for _, version in spans)
    lengths = torch.tensor(batch.lengths("response_ids"))
    batch = batch.with_tokens(advantages=grpo_advantages(batch).repeat_interleave(lengths))
    tokens = int(batch.flat("loss_mask").sum())
    if reference is not None:
        batch = batch.with_tokens(ref_logprobs=_scores(reference, batch))
        reference.rest()
    parts = _mini_batches(config, batch)
    # The first update that changes the weights sees the old ones, so its own pass gives the old log-probs.
    first = next((index for index, part in enumerate(parts) if len(part)), 0)
    parts[first + 1 :] = [
        part.with_tokens(old_logprobs=_scores(actor, part)) if len(part) else part for part in parts[first + 1 :]
    ]

    lr = learning_rate(config.actor.optimizer, step, config.trainer.steps)
    totals: Counter[str] = Counter()
    norms = []
    for part in parts:
        for share in actor.forward_backward(part, PolicyLoss(config.algorithm)) if len(part) else []:
            totals.update(share)
        norms.append(actor.optimizer_step(lr)[0])
    if not all(map(math.isfinite, norms)):
        log.warning("In step %d a gradient was not finite, and was not applied.", step)

    metrics = {
        "actor/loss": totals["loss"] / len(parts),
        "actor/grad_norm": fmean(norms),
        "actor/lr": lr,
        "actor/clip_fraction": totals["clipped"] / max(tokens, 1),
        "actor/trained_samples": sum(map(len, parts)),
        "rollout/logprob_gap": totals["logprob_gap"] / max(totals["tokens"], 1),
        "rollout/staleness": staleness,
    }
    return metrics if reference is None else {**metrics, "actor/kl": totals["kl"] / len(parts)}


def _scores(engine: WorkerGroup, batch: Batch) -> torch.Tensor:
    scored: Batch = engine.score(batch.select(["prompt_ids", "response_ids", "loss_mask", "group_id"], [], []))
    return scored.flat("scores")


def _mini_batches(config: Config, batch: Batch) -> list[Batch]:
    """One batch of whole groups for each update, with token weights, and without the rows whose loss term is 0."""
    updates, algorithm = config.algorithm.updates_per_step, config.algorithm
    update_of_row = batch["group_id"] // (config.trainer.prompts_per_step // updates)
    parts = []
    for update in range(updates):
        part = batch[update_of_row == update]
        # Weights come first, so that the rows left out still count in the denominators.
        part = part.with_tokens(weights=token_weights(part, algorithm.aggregation, config.rollout.max_new_tokens))
        parts.append(part if algorithm.kl_coef else part[[bool(row.any()) for row in part.rows("advantages")]])
    return parts
