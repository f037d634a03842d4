"""Explains a lack of memory or of disk space by the phase of the run in which it came."""

import contextlib
import errno
import re
from collections.abc import Iterator

from rl_trainer.errors import TrainingError

_NO_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|can't allocate memory|running low on memory", re.I)
_LOWER_MEMORY = {
    "start-up": "raise actor.devices, or set model.lora.rank, actor.offload_weights or cluster.colocate=false",
    "sampling": "lower rollout.memory_fraction, set actor.offload_optimizer, or raise rollout.devices",
    "training": "lower actor.max_tokens_per_micro_batch, set actor.options.gradient_checkpointing=true, "
    "or raise actor.devices",
    "saving": "set actor.offload_optimizer, or raise actor.devices",
}


def lacks_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Explains a lack of memory or of disk space, here or in a worker."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if isinstance(error, TrainingError) and name != "start-up":
            raise  # It is complete, and may quote a reward's own error.
        resume = "The same command then resumes from the last whole checkpoint."
        if found := [line.strip() for line in text.splitlines() if _NO_MEMORY.search(line)]:
            raise TrainingError(
                f"Out of memory in {name}. To use less, {_LOWER_MEMORY[name]}. {resume} {found[-1]}"
            ) from error
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in text:
            raise TrainingError(f"The disk is full. Make room, or lower trainer.keep_checkpoints. {resume}") from error
        raise
