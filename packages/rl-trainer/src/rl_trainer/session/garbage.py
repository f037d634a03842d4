"""The driver's memory in large steps: when it looks for reference cycles, and what it does with freed pages."""

import contextlib
import gc
from collections.abc import Callable, Iterator

from rl_config import Config, algorithm_parts
from rl_config.support.host import keep_freed_memory

_LARGE_STEP = 2048
_OBJECTS_PER_SAMPLE = 64


@contextlib.contextmanager
def collecting_between_steps(config: Config, inline: bool) -> Iterator[Callable[[], object]]:
    """Gives the function to call between steps.

    Each sample keeps dozens of objects alive until its step ends, and the collector would go through them again and
    again. The next step then needs as much memory, so that is kept. A driver that holds a model is left as it is,
    since there a cycle may keep a pass's tensors.
    """
    steps = 1 + algorithm_parts(config.algorithm).max_staleness
    samples = steps * config.trainer.prompts_per_step * config.rollout.samples_per_prompt
    if inline or samples < _LARGE_STEP or not gc.isenabled():
        yield lambda: None
        return
    keep_freed_memory()
    thresholds = gc.get_threshold()
    gc.freeze()  # The libraries and the data.
    gc.set_threshold(_OBJECTS_PER_SAMPLE * samples)
    try:
        yield gc.collect
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
