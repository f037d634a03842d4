"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_config import named_sources
from rl_controller import Batch
from rl_engines import TokenOutputs
from rl_trainer.algorithms.by_source import loss_parts, source_ids, source_metrics, validation_parts
from rl_trainer.algorithms.coupled import LinearLoss, row_sums
from rl_trainer.algorithms.losses import token_weights

if TYPE_CHECKING:
    from rl_trainer.session.session import Session


def loop(session: Session) -> None:
    sources = list(named_sources(session.config, "train"))
    for step in session.steps():
        batch = session.rows(step)
        weights, lengths = token_weights(batch), torch.tensor(batch.lengths("response_ids"))
        batch = batch.with_tokens(weights=-weights, source_id=source_ids(batch, sources).repeat_interleave(lengths))
        metrics = session.actor.update(batch, _SftLoss("weights", len(sources)))
        session.log({"actor/tokens": int(batch.flat("loss_mask").sum())})
        session.log(source_metrics(batch, sources, row_sums(weights, batch), metrics))


def validate(session: Session) -> dict[str, float]:
    """The mean over all of the validation set's trained tokens, and over each source's."""
    totals, tokens = defaultdict[str, float](float), defaultdict[str, int](int)
    for batch in session.validation_rows():
        for prefix, part in validation_parts(batch.with_tokens(logprobs=session.actor.score(batch))):
            mask = part.flat("loss_mask")
            totals[prefix] -= float(part.flat("logprobs")[mask].double().sum())
            tokens[prefix] += int(mask.sum())
    return {f"{prefix}/loss": total / tokens[prefix] for prefix, total in totals.items()}


@dataclass(frozen=True)
class _SftLoss(LinearLoss):
    """A linear loss that also gives each source's part of it."""

    sources: int

    def inputs(self, batch: Batch) -> dict[str, Tensor]:
        return {"factors": batch.flat(self.column), "source_id": batch.flat("source_id")}

    def compute(self, outputs: TokenOutputs, inputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor | float]]:
        terms = outputs.logprobs * inputs["factors"].to(outputs.logprobs.dtype)
        return terms.sum(), {**loss_parts(terms, inputs["source_id"], self.sources)}
