"""Learning-rate schedules."""

import math

from rl_config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """The rate for all the updates of training step `step`, counted from 1.

    It rises to the peak at the last warm-up step (or starts there), and a falling rate reaches its floor at the
    last step. No state is kept, so skipped updates and resumes can't shift it.
    """
    peak_step = max(config.warmup_steps, 1)
    if step <= peak_step:
        return config.lr * step / peak_step
    if config.schedule == "constant":
        return config.lr
    done = min((step - peak_step) / max(total_steps - peak_step, 1), 1.0)
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)
