"""Which prompts a step trains on."""

import functools
import random

from rl_config import Config


def prompt_indices(config: Config, count: int, step: int) -> list[int]:
    """Places in a data set of `count` prompts. Epochs follow each other without a gap, even within a step.

    It depends on the step alone, so there is no cursor that a resume could get wrong.
    """
    size = config.trainer.prompts_per_step
    places = (divmod(place, count) for place in range((step - 1) * size, step * size))
    return [_shuffled(count, config.trainer.seed, epoch)[at] if config.data.shuffle else at for epoch, at in places]


def spare_indices(config: Config, count: int, step: int, drawn: int, wanted: int) -> list[int]:
    """Prompts to replace groups without signal. They are drawn at random, so that the steps' own order isn't moved."""
    return random.Random(f"{config.trainer.seed} spare {step} {drawn}").choices(range(count), k=wanted)


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
