"""Direct preference optimization (Rafailov et al., 2023)."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_config import named_sources
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms.by_source import loss_parts, source_ids, source_metrics, validation_parts
from rl_trainer.algorithms.coupled import row_sums

if TYPE_CHECKING:
    from rl_trainer.session.session import Session

_MEANS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def loop(session: Session) -> None:
    sources = list(named_sources(session.config, "train"))
    for step in session.steps():
        batch = session.rows(step)
        batch = batch.with_columns(source_id=source_ids(batch, sources))
        batch = batch.with_tokens(ref_logprobs=session.reference.score(batch))
        loss = PreferenceLoss(session.config.algorithm.beta, pairs=len(batch.groups()), sources=len(sources))
        if session.actor.keeps_groups_whole(batch):
            batch.meta_info["whole_groups"] = True
            metrics = session.actor.update(batch, loss.of_whole_pairs)
        else:
            metrics = session.actor.update_coupled(batch, loss)
        session.log({f"actor/{name}": metrics[name] for name in _MEANS})
        rows_of_pair = batch["group_id"].bincount()[batch["group_id"]]
        session.log(source_metrics(batch, sources, 1 / (loss.pairs * rows_of_pair.double()), metrics))


def validate(session: Session) -> dict[str, float]:
    """Means over all of the validation set's pairs, and over each source's."""
    totals, pairs = defaultdict[tuple[str, str], float](float), defaultdict[str, int](int)
    for batch in session.validation_rows():
        batch = batch.with_tokens(ref_logprobs=session.reference.score(batch), logprobs=session.actor.score(batch))
        for prefix, part in validation_parts(batch):
            loss, metrics = PreferenceLoss(session.config.algorithm.beta, pairs=1)(part.flat("logprobs"), part)
            for name, value in {"loss": loss, **metrics}.items():
                totals[prefix, name] += float(value)
            pairs[prefix] += len(part.groups())
    return {f"{prefix}/{name}": total / pairs[prefix] for (prefix, name), total in totals.items()}


@dataclass(frozen=True)
class PreferenceLoss:
    """DPO's loss and metrics, each summed over the pairs of a batch and divided by `pairs`.

    It reads `group_id`, `chosen` and the per-token column `ref_logprobs`. Every pair must be whole.
    """

    beta: float
    pairs: int
    sources: int = 0
    """With any, it also reads `source_id`, and gives each source's part of the loss."""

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
        terms = weights * -torch.nn.functional.logsigmoid(margins)
        if self.sources:
            metrics |= loss_parts(terms, batch["source_id"], self.sources)
        return terms.sum(), metrics

    def of_whole_pairs(self, outputs: TokenOutputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The same as an engine's loss function, for a batch with `meta_info["whole_groups"]`."""
        return self(outputs.logprobs, batch)
