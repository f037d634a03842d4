"""How fast a device multiplies and copies, which is all that the floors need to know of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rl_config.support.host import usable_cpus


@dataclass(frozen=True)
class Rates:
    operations: float
    """A second, in a large matrix product. A multiplication and its addition are two."""
    bytes: float
    """A second, read and written in a large copy."""

    @classmethod
    def measure(cls, place: torch.device, dtype: torch.dtype) -> "Rates":
        size, length = (8192, 2**30) if place.type == "cuda" else (2048, 2**29)
        left, right, product = torch.randn(3, size, size, device=place, dtype=dtype)
        source, target = torch.ones(2, length // 4, device=place)
        multiplying = _best_seconds(lambda: torch.mm(left, right.T, out=product), place)
        copying = _best_seconds(lambda: target.copy_(source), place)
        return cls(2 * size**3 / multiplying, 2 * length / copying)

    @classmethod
    def assumed(cls, kind: str) -> "Rates":
        """For a plan, which measures nothing: an H100's, or those of this machine's cores if each is a common one."""
        return cls(800e12, 3.0e12) if kind == "cuda" else cls(0.1e12, 20e9).times(usable_cpus())

    def times(self, devices: float) -> "Rates":
        return Rates(self.operations * devices, self.bytes * devices)


def _best_seconds(work: Callable[[], object], place: torch.device) -> float:
    """The shortest time that `work` takes, over at least three tries and half a second."""
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds[1:]) < 0.5:
        began = time.perf_counter()
        work()
        if place.type == "cuda":
            torch.cuda.synchronize(place)
        seconds.append(time.perf_counter() - began)
    return min(seconds)
