"""Convolutions and recurrent layers over packed tokens in which several runs continue the same earlier ones."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rl_controller.models.fast_path.convolution import Windows
from rl_controller.models.fast_path.recurrence import ScanInputs
from rl_controller.models.fast_path.runs import Integers, Runs, ranges, upload
from rl_controller.models.fast_path.scan import scan_runs


class _Levels(NamedTuple):
    """The nodes of a tree, by their depth."""

    tokens: Tensor
    """The row's tokens in that order."""
    places: Tensor
    """Each token's place in `tokens`."""
    runs: list[Runs]
    parents: list[Tensor]
    """From the second level on, each node's parent among those of the level before."""


class TreeRecurrence:
    """A `Recurrence` for one pass. A node is a run of tokens with no branch inside it.

    The nodes of one depth run together, each from its parent's last state, so a prompt's state is computed once.
    """

    def __init__(self, previous: Integers, device: torch.device) -> None:
        """`previous` has for each token the place of the one before it in its sequence, or -1."""
        self._previous, self._device = previous, device
        jumps = (previous != np.arange(len(previous)) - 1) | (previous < 0)
        starts = np.union1d(np.flatnonzero(jumps), previous[jumps] + 1)
        self._nodes = Runs(np.diff(starts, append=len(previous)), device)
        self._windows: dict[int, Windows] = {}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (taps := weight.shape[1]) not in self._windows:
            # Before a sequence's start comes one more place, which holds zeros.
            previous = np.append(self._previous, -1) % (len(x) + 1)
            before, places = np.empty((len(self._nodes.starts), taps - 1), np.int64), self._nodes.starts
            for column in reversed(range(taps - 1)):
                places = before[:, column] = previous[places]
            self._windows[taps] = Windows.of(self._nodes, before)
        return self._windows[taps].convolve(F.pad(x, (0, 0, 0, 1)), weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        levels, outputs, states = self._levels, [], None
        sizes = [int(runs.lengths.sum()) for runs in levels.runs]
        by_level = zip(*(x.index_select(0, levels.tokens).split(sizes) for x in inputs.tensors), strict=True)
        for depth, (runs, tensors) in enumerate(zip(levels.runs, by_level, strict=True)):
            if states is not None:
                states = states.index_select(0, levels.parents[depth - 1])
            output, states = scan_runs(runs, inputs.with_tensors(tensors), states)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, levels.places)

    @functools.cached_property
    def _levels(self) -> _Levels:
        starts, lengths = self._nodes.starts, self._nodes.lengths
        parents = np.searchsorted(starts, self._previous[starts], side="right") - 1
        levels = [np.flatnonzero(parents < 0)]
        while len(children := np.flatnonzero(np.isin(parents, levels[-1]))):
            levels.append(children)
        order = np.concatenate(levels)
        tokens, device = ranges(starts[order], lengths[order]), self._device
        return _Levels(
            tokens=upload(tokens, device),
            places=upload(np.argsort(tokens), device),
            runs=[Runs(lengths[level], device) for level in levels],
            parents=[
                upload(np.searchsorted(above, parents[level]), device) for above, level in itertools.pairwise(levels)
            ],
        )
