"""Runs of tokens that lie one after another in a row, and the indices with which recurrent layers go through them."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.integer[Any]]
CHUNK = 64
"""The most tokens that a scan takes in one step."""


def upload(array: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A copy on the device, for which the host doesn't wait."""
    tensor = torch.as_tensor(array).contiguous()
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """The numbers of several ranges, one after another."""
    numbers: Integers = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return numbers


class Chunks(NamedTuple):
    """Each run's first chunk, then each one's second, and so on. Longer runs come first, so a step takes a prefix."""

    counts: list[int]
    """The chunks of each step."""
    tokens: Tensor
    """[chunks, size]: places in the row. A run's last token fills its last chunk."""
    real: Tensor
    """[chunks, size]: 0 for that filling, else 1."""
    places: Tensor
    """Each token's place in the flattened `tokens`."""
    order: Tensor
    """The runs from the longest down."""
    ranks: Tensor
    """Each run's place in `order`."""


class Runs:
    """None of them is empty, and none sees another."""

    def __init__(self, lengths: Integers, device: torch.device) -> None:
        self.lengths, self.starts, self.device = lengths, lengths.cumsum() - lengths, device

    @functools.cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """Each run's start and the last one's end, on the device and on the host."""
        bounds = torch.from_numpy(np.append(self.starts, self.lengths.sum()))
        return upload(bounds, self.device), bounds

    @functools.cached_property
    def chunks(self) -> Chunks:
        size, order = min(CHUNK, int(self.lengths.max())), np.argsort(-self.lengths, kind="stable")
        steps, ranks = np.nonzero(np.arange(0, self.lengths.max(), size)[:, None] < self.lengths[order])
        offsets, runs = steps[:, None] * size + np.arange(size), order[ranks, None]
        real = offsets < self.lengths[runs]
        tokens = self.starts[runs] + np.minimum(offsets, self.lengths[runs] - 1)
        places = np.empty(self.lengths.sum(), np.int64)
        places[tokens[real]] = np.flatnonzero(real)
        arrays = tokens, real.astype(np.float32), places, order, np.argsort(order)
        return Chunks(np.bincount(steps).tolist(), *(upload(array, self.device) for array in arrays))
