"""The least time that a step's sampling and update can take, from a device's multiply rate and bandwidth."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rl_controller.models import ModelInfo
from rl_trainer.commands.bench.workloads import Workload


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

    def times(self, devices: int) -> "Rates":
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


@dataclass(frozen=True)
class Floors:
    """The least time for a step of a dense model with all weights trained. A group's prompt counts once."""

    model: ModelInfo
    load: Workload
    value_bytes: int
    """The size of a weight, and of a number in the cache."""

    def token_seconds(self, rates: Rates) -> float:
        """One more token for every sample, half way through the responses.

        The products go at the multiply rate, or their weights at the bandwidth. Then each cached token is read once.
        """
        model, load, weights = self.model, self.load, self._layer_weights + self._head_weights
        rows = load.prompts * load.samples
        products = max(2 * weights * rows / rates.operations, self.value_bytes * weights / rates.bytes)
        cached = load.prompts * load.prompt_tokens + rows * load.new_tokens / 2
        return products + cached * 2 * model.layers * model.key_size * self.value_bytes / rates.bytes

    def sampling_seconds(self, rates: Rates) -> float:
        return self._prompt_operations / rates.operations + self.load.new_tokens * self.token_seconds(rates)

    def update_seconds(self, rates: Rates) -> float:
        """A forward pass, and a backward pass of twice its operations."""
        load = self.load
        each = 2 * self._head_weights + self._token_operations(load.prompt_tokens + load.new_tokens / 2)
        return 3 * (self._prompt_operations + load.prompts * load.samples * load.new_tokens * each) / rates.operations

    @property
    def _prompt_operations(self) -> float:
        return self.load.prompts * self.load.prompt_tokens * self._token_operations(self.load.prompt_tokens / 2)

    def _token_operations(self, attended: float) -> float:
        return 2 * self._layer_weights + 4 * self.model.layers * self.model.query_size * attended

    @property
    def _layer_weights(self) -> int:
        return self.model.layers * self.model.layer_parameters

    @property
    def _head_weights(self) -> int:
        return self.model.vocab_size * self.model.hidden_size
