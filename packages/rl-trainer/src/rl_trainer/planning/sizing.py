"""The parts of a plan with which workers size themselves. Only a worker knows its device."""

import math
from dataclasses import dataclass, replace

from rl_config import ConfigError
from rl_controller.models import Device

RUNTIME_BYTES = {"cpu": 2**30, "cuda": 3 * 2**29}
"""Of one process. On a CPU: Python, torch and the kernels' buffers. On a GPU: CUDA's context and NCCL's buffers."""


@dataclass(frozen=True)
class Held:
    """Bytes that stay on a device during a role's turn, for each device that it may turn out to be."""

    by_device: dict[tuple[str, bool], int]
    """By the device's kind, and whether it has bfloat16 natively."""

    def on(self, device: Device) -> int:
        if (key := (device.kind, device.native_bfloat16)) not in self.by_device:
            raise ConfigError(f"One of the run's engines doesn't run on a {device.kind}. Check cluster.device.")
        return self.by_device[key]


@dataclass(frozen=True, kw_only=True)
class CacheBudget:
    """How large a served model's cache may be."""

    held: Held
    """The model's own weights, and what the engines keep while they are idle."""
    least: Held
    """The smallest cache with which the replica starts."""
    spare: Held
    """What must stay free beside the cache, for new weights."""
    fraction: float | None
    """`rollout.memory_fraction`."""
    preallocated: bool

    def bytes_on(self, device: Device) -> int:
        total, least = device.memory_bytes, self.least.on(device)
        if self.fraction:
            if total * self.fraction < least:
                raise ConfigError(_too_small(self.fraction, least, total))
            return int(total * self.fraction)
        left, runtime = total - self.held.on(device), RUNTIME_BYTES[device.kind]
        if self.preallocated:
            share = min(0.8 * (left - 4 * runtime), left - 3 * runtime - self.spare.on(device))
        else:
            # A cache that grows needs room for a copy of itself, and its sampler's activations have no bound.
            share = left / 2
        return int(max(share, total / 20, least))


def _too_small(fraction: float, least: int, total: int) -> str:
    enough = math.ceil(1000 * least / total) / 1000
    advice = f"Set it to null, or raise it to {enough:g} or more." if enough < 1 else "Set it to null."
    return (
        f"rollout.memory_fraction={fraction:g} gives a cache of {fraction * total / 2**30:.3g} GiB, and the sampler "
        f"doesn't start without {least / 2**30:.3g} for one whole sequence. {advice}"
    )


def room_beside(device: Device, held_bytes: int) -> Device:
    """The device as an engine is to see it: without what the other models keep there during its turn."""
    return replace(device, memory_bytes=max(device.memory_bytes - held_bytes, device.memory_bytes // 10))
