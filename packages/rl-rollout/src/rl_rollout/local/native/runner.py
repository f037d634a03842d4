"""The runner for a CPU with a C++ compiler."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_rollout.local.cache import LayerCache
from rl_rollout.local.decoders.gathered import GatheringRunner
from rl_rollout.local.decoders.prepacked import Linear, Operations, Then
from rl_rollout.local.decoders.runner import PagedAttention
from rl_rollout.local.layout import Layout
from rl_rollout.local.native.library import library
from rl_rollout.local.pages import PAGE

# The kernels take sizes that this divides.
_BLOCK = 32


def _head_shapes(runner: GatheringRunner) -> set[tuple[int, ...]]:
    """The query heads, key heads, key size and value size that the model's layers have."""
    sizes = {(keys.shape[3], values.shape[3]) for keys, values, _ in runner.cache.layers}
    return {heads + own for heads in runner.cache.query_heads for own in sizes}


class NativeRunner(GatheringRunner):
    """Its decoding attention reads the pages where they lie."""

    def __init__(self, model: CausalLM, max_rows: int, max_bytes: int) -> None:
        super().__init__(model, max_rows, max_bytes)
        (heads, key_heads, key_size, value_size), *others = _head_shapes(self)
        if others or key_size % _BLOCK or value_size % _BLOCK or model.info.hidden_size % _BLOCK:
            raise ValueError(f"they need layers that are alike, with sizes that {_BLOCK} divides")
        if any(x.dtype != model.dtype for layer in self.cache.layers for x in (layer.keys, layer.values)):
            raise ValueError("they need keys and values of the weights' type")
        self._kernels = library(
            PAGE=PAGE,
            KEY_HEADS=key_heads,
            GROUP=heads // key_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            BFLOAT16={torch.float32: 0, torch.bfloat16: 1}[model.dtype],
        )
        self.operations = _Operations(self._kernels)
        self.cache.transpose_keys()

    def _decoding(self, layout: Layout) -> PagedAttention:
        prompt, own = layout.prompt, layout.own
        tables = np.concatenate([prompt.tables.ravel(), own.tables.ravel()], dtype=np.int64)
        prompt_starts = np.repeat(np.arange(len(prompt.counts)) * prompt.tables.shape[1], prompt.counts)
        own_starts = prompt.tables.size + np.arange(len(own.counts)) * own.tables.shape[1]
        rows = np.stack([layout.slots[0], prompt_starts, prompt.seen[0], own_starts, own.seen[0]], 1, dtype=np.int64)

        def attend(cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            query, key, value = (
                x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (query, key, value)
            )
            output = query.new_empty(*query.shape[:2], value.shape[2])
            self._kernels.attend(
                *(rows.ctypes.data, len(rows), tables.ctypes.data, cache.keys.data_ptr(), cache.values.data_ptr()),
                *(query.data_ptr(), query.stride(0), key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)),
                *(output.data_ptr(), scale, torch.get_num_threads()),
            )
            return output

        return attend


class _Operations(Operations):
    def __init__(self, kernels: ctypes.CDLL) -> None:
        self._kernels, self._has_linear = kernels, bool(kernels.has_linear())

    def copies(self, layer: nn.Linear) -> bool:
        return not (
            self._has_linear and layer.weight.is_contiguous() and all(n % _BLOCK == 0 for n in layer.weight.shape)
        )

    def linear(self, rows: int, *layers: nn.Linear) -> Linear:
        return super().linear(rows, *layers) if any(map(self.copies, layers)) else _OwnLinear(self._kernels, layers)

    def normed(self, norm: Any, x: Tensor) -> Tensor:
        if x.dtype != norm.weight.dtype:
            return super().normed(norm, x)
        x, size = x.contiguous(), x.shape[-1]
        output, weight = torch.empty_like(x), norm.weight.data_ptr()
        self._kernels.normalise(x.data_ptr(), x.numel() // size, size, weight, norm.variance_epsilon, output.data_ptr())
        return output

    def rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = cos.to(x.dtype).contiguous(), sin.to(x.dtype).contiguous()
        self._kernels.rotate(x.data_ptr(), len(x), x.stride(0), x.shape[1], cos.data_ptr(), sin.data_ptr())
        return x


class _OwnLinear:
    """A `Linear` for bfloat16 with AMX, or float32 with AVX2. It reads the model's own weights, and needs no copy."""

    def __init__(self, kernels: ctypes.CDLL, layers: tuple[nn.Linear, ...]) -> None:
        self._linear, self._outputs = kernels.linear, sum(layer.out_features for layer in layers)
        self._parts = [(layer.weight.data, None if layer.bias is None else layer.bias.data) for layer in layers]

    def __call__(self, x: Tensor, then: Then = "none", other: Tensor | None = None) -> Tensor:
        x, other = x.contiguous(), None if other is None else other.contiguous()
        result, start = x.new_empty(*x.shape[:-1], self._outputs), 0
        for weight, bias in self._parts:
            outputs, inputs = weight.shape
            self._linear(
                *(x.data_ptr(), x.numel() // inputs, inputs, weight.data_ptr(), _address(bias), outputs),
                *(("none", "swish", "mul", "add").index(then), _address(other, start), _address(result, start)),
                *(self._outputs, torch.get_num_threads()),
            )
            start += outputs
        return result


def _address(tensor: Tensor | None, start: int = 0) -> int | None:
    return None if tensor is None else tensor.data_ptr() + start * tensor.itemsize
