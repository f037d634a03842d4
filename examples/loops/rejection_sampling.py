"""Rejection-sampling fine-tuning: sample a group for each prompt, and imitate its best samples.

./run python examples/loops/rejection_sampling.py [key=value ...]
"""

import sys
from pathlib import Path

from rl_config import load_config
from rl_trainer import train
from rl_trainer.algorithms import token_weights

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "config.yaml"
SETTINGS = ["trainer.steps=10", "actor.optimizer.lr=5e-5", "trainer.output_dir=runs/rejection_sampling"]


def imitation_loss(outputs, batch):
    # The engine sees the batch in parts and adds their losses up, so the weights come from the whole batch.
    return -(outputs.logprobs * batch.flat("weights")).sum(), {}


def best_rows(batch):
    """In each group, the rows with the highest reward. A group in which all are equal teaches nothing."""
    chosen = []
    for rows in batch.groups():
        rewards = batch["reward"][rows]
        if rewards.max() > rewards.min():
            chosen += [row for row, reward in zip(rows, rewards, strict=True) if reward == rewards.max()]
    return chosen


def loop(session):
    for step in session.steps():
        batch = session.sample(step)
        best = batch[best_rows(batch)]
        best = best.with_tokens(weights=token_weights(best))
        session.actor.update(best, imitation_loss)
        session.publish()
        session.log({"kept": len(best) / len(batch)})


if __name__ == "__main__":
    train(load_config(QUICKSTART, [*SETTINGS, *sys.argv[1:]]), loop=loop)
