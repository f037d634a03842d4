"""Convolutions and recurrent layers on the cache's states, in torch's operations. Each object serves one pass."""

import numpy as np
import torch
from torch import Tensor

from rl_controller.models.fast_path import Runs, ScanInputs, Windows, scan_runs, upload
from rl_rollout.local.cache import Cache


class Reading:
    """A `Recurrence` in which each run of tokens advances the states at its place."""

    def __init__(self, cache: Cache, runs: Runs, places: Tensor) -> None:
        self._stores, self._runs, self._places = iter(cache.states), runs, places
        self._windows: dict[int, tuple[Windows, Tensor]] = {}

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states, runs = next(self._stores).states, self._runs
        if (kept := states.shape[1]) not in self._windows:
            windows = Windows.of(runs, len(x) + np.arange(len(runs.lengths) * kept).reshape(-1, kept))
            ends = (runs.lengths + kept).cumsum()
            self._windows[kept] = windows, windows.sources[upload(ends[:, None] + np.arange(-kept, 0), runs.device)]
        windows, last = self._windows[kept]
        inputs = torch.cat([x, states[self._places].flatten(0, 1).to(x.dtype)])
        states[self._places] = inputs[last].float()
        return windows.convolve(inputs, weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        states = next(self._stores).states
        output, states[self._places] = scan_runs(self._runs, inputs, states[self._places])
        return output


class Stepping:
    """A `Recurrence` in which each token advances the states at its place."""

    def __init__(self, cache: Cache, places: Tensor) -> None:
        self._stores, self._places = iter(cache.states), places

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        states = next(self._stores).states
        window = torch.cat([states.index_select(0, self._places), x[:, None].float()], 1)
        states.index_copy_(0, self._places, window[:, 1:])
        output = (window * weight.T.contiguous()).sum(1)
        return (output if bias is None else output + bias).to(x.dtype)

    def scan(self, inputs: ScanInputs) -> Tensor:
        states, sharing = next(self._stores).states, inputs.value.shape[1] // inputs.key.shape[1]
        query, key = (x.float().repeat_interleave(sharing, 1)[:, :, None] for x in (inputs.query, inputs.key))
        state = states.index_select(0, self._places).mul_(inputs.decay.float().exp()[..., None, None])
        write = inputs.value.float()[:, :, None]
        if inputs.delta:
            write = write - key @ state
        state.addcmul_(key.mT, write * inputs.strength[..., None, None])
        states.index_copy_(0, self._places, state)
        return (query @ state).squeeze(2)
