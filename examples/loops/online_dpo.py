"""Online DPO (Guo et al., 2024): in each group, prefer the best sample to the worst.

./run python examples/loops/online_dpo.py [key=value ...]
"""

import sys
from pathlib import Path

import torch

from rl_config import load_config
from rl_trainer import train
from rl_trainer.algorithms import row_sums

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "config.yaml"
SETTINGS = ["algorithm.reference=true", "trainer.steps=10", "trainer.output_dir=runs/online_dpo"]
BETA = 0.1


def pairs_of(batch):
    """Each group's best row and then its worst, unless their rewards are equal."""
    chosen = []
    for rows in batch.groups():
        rewards = batch["reward"][rows]
        if rewards.max() > rewards.min():
            chosen += [rows[rewards.argmax()], rows[rewards.argmin()]]
    return batch[chosen]


def dpo_loss(logprobs, pairs):
    # It compares two rows, so it needs the whole batch at once: see `update_coupled` below.
    ratios = row_sums(logprobs - pairs.flat("reference"), pairs)
    margins = BETA * (ratios[0::2] - ratios[1::2])
    return -torch.nn.functional.logsigmoid(margins).mean(), {"margin": margins.mean()}


def loop(session):
    for step in session.steps():
        pairs = pairs_of(session.sample(step))
        pairs = pairs.with_tokens(reference=session.reference.score(pairs))
        metrics = session.actor.update_coupled(pairs, dpo_loss)
        session.publish()
        session.log({"pairs": len(pairs) // 2, "margin": metrics.get("margin", 0)})


if __name__ == "__main__":
    train(load_config(QUICKSTART, [*SETTINGS, *sys.argv[1:]]), loop=loop)
