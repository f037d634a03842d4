"""Supervised fine-tuning: the mean negative log-prob of the assistant's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rl_trainer.algorithms.coupled import LinearLoss
from rl_trainer.algorithms.losses import token_weights

if TYPE_CHECKING:
    from rl_trainer.session.session import Session


def loop(session: Session) -> None:
    for step in session.steps():
        batch = session.rows(step)
        batch = batch.with_tokens(weights=-token_weights(batch))
        session.actor.update(batch, LinearLoss("weights"))
        session.log({"actor/tokens": int(batch.flat("loss_mask").sum())})


def validate(session: Session) -> dict[str, float]:
    """The mean over all of the validation set's trained tokens."""
    total, tokens = 0.0, 0
    for batch in session.validation_rows():
        mask = batch.flat("loss_mask")
        total -= float(session.actor.score(batch)[mask].double().sum())
        tokens += int(mask.sum())
    return {"val/loss": total / tokens}
