"""Direct preference optimization (Rafailov et al., 2023)."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms.coupled import row_sums

if TYPE_CHECKING:
    from rl_trainer.session.session import Session

_MEANS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def loop(session: Session) -> None:
    for step in session.steps():
        batch = session.rows(step)
        batch = batch.with_tokens(ref_logprobs=session.reference.score(batch))
        loss = PreferenceLoss(session.config.algorithm.beta, pairs=len(batch.groups()))
        if session.actor.keeps_groups_whole(batch):
            batch.meta_info["whole_groups"] = True
            metrics = session.actor.update(batch, loss.of_whole_pairs)
        else:
            metrics = session.actor.update_coupled(batch, loss)
        session.log({f"actor/{name}": metrics[name] for name in _MEANS})


def validate(session: Session) -> dict[str, float]:
    """Means over all of the validation set's pairs."""
    totals: dict[str, float] = defaultdict(float)
    pairs = 0
    for batch in session.validation_rows():
        batch = batch.with_tokens(ref_logprobs=session.reference.score(batch))
        loss, metrics = PreferenceLoss(session.config.algorithm.beta, pairs=1)(session.actor.score(batch), batch)
        for name, value in {"loss": loss, **metrics}.items():
            totals[name] += float(value)
        pairs += len(batch.groups())
    return {f"val/{name}": total / pairs for name, total in totals.items()}


@dataclass(frozen=True)
class PreferenceLoss:
    """DPO's loss and metrics, each summed over the pairs of a batch and divided by `pairs`.

    It reads `group_id`, `chosen` and the per-token column `ref_logprobs`. Every pair must be whole.
    """

    beta: float
    pairs: int

    def __call__(self, logprobs: Tensor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = self.beta * row_sums(logprobs - batch.flat("ref_logprobs"), batch)
        # A side may have several rows. Each row gets its whole pair's sums, with no shape that depends on the data.
        same_pair = batch["group_id"][:, None] == batch["group_id"]
        chosen = torch.where(same_pair & batch["chosen"], rewards, 0).sum(1)
        rejected = torch.where(same_pair & ~batch["chosen"], rewards, 0).sum(1)
        weights = 1 / (self.pairs * same_pair.sum(1).to(rewards.dtype))
        margins = chosen - rejected
        values = (margins > 0, margins, chosen, rejected)
        metrics = {name: (weights * value.detach()).sum() for name, value in zip(_MEANS, values, strict=True)}
        return (weights * -torch.nn.functional.logsigmoid(margins)).sum(), metrics

    def of_whole_pairs(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The same as an engine's loss function, for a batch with `meta_info["whole_groups"]`."""
        return self(outputs.logprobs, batch)
