"""The runner for a CPU with a C++ compiler."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.fast_path import Recurrence, ScanInputs, Variant, form_of
from rl_rollout.local.cache import Cache, LayerCache
from rl_rollout.local.decoders.gathered import GatheringRunner
from rl_rollout.local.decoders.prepacked import Linear, Operations, Then
from rl_rollout.local.decoders.runner import PagedAttention
from rl_rollout.local.layout import Layout
from rl_rollout.local.native.library import library
from rl_rollout.local.pages import PAGE
from rl_rollout.local.routes import RouteRecorder

# The kernels take sizes that this divides.
_BLOCK = 32


class NativeRunner(GatheringRunner):
    """Its decoding steps read the pages and the states where they lie."""

    def __init__(self, model: CausalLM, max_rows: int, max_bytes: int, recorder: RouteRecorder | None = None) -> None:
        super().__init__(model, max_rows, max_bytes, recorder)
        # A model may have no attention at all.
        shapes = sorted(self.cache.head_shapes) or [(1, 1, _BLOCK, _BLOCK)]
        sizes = [size for shape in shapes for size in shape[2:]] + [x.states.shape[-1] for x in self.cache.states]
        if any(size % _BLOCK for size in [model.info.hidden_size, *sizes]):
            raise ValueError(f"they need sizes that {_BLOCK} divides")
        if any(x.dtype != model.dtype for layer in self.cache.layers for x in layer.tensors):
            raise ValueError("they need keys and values of the weights' type")
        self._kernels_by_shape = {
            (heads, key_heads, key_size, value_size): library(
                PAGE=PAGE,
                KEY_HEADS=key_heads,
                GROUP=heads // key_heads,
                KEY_SIZE=key_size,
                VALUE_SIZE=value_size,
                BFLOAT16={torch.float32: 0, torch.bfloat16: 1}[model.dtype],
            )
            for heads, key_heads, key_size, value_size in shapes
        }
        self._kernels = self._kernels_by_shape[shapes[0]]
        self.operations = _Operations(self._kernels, model.dtype)
        self.cache.transpose_keys()

    def _stepping(self, places: Tensor) -> Recurrence:
        return _NativeStepping(self._kernels, self.model.dtype, self.cache, places)

    def _decoding(self, layout: Layout) -> PagedAttention:
        prompt, own = layout.prompt, layout.own
        tables = np.concatenate([prompt.tables.ravel(), own.tables.ravel()], dtype=np.int64)
        prompt_starts = np.repeat(np.arange(len(prompt.counts)) * prompt.tables.shape[1], prompt.counts)
        own_starts = prompt.tables.size + np.arange(len(own.counts)) * own.tables.shape[1]
        of_prompt, of_own = (prompt.skipped[0], prompt.seen[0]), (own.skipped[0], own.seen[0])
        rows = np.stack([layout.slots[0], prompt_starts, *of_prompt, own_starts, *of_own], 1, dtype=np.int64)

        def attend(
            cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant
        ) -> Tensor:
            query, key, value = (
                x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (query, key, value)
            )
            output = query.new_empty(*query.shape[:2], value.shape[2])
            sinks = None if variant.sinks is None else variant.sinks.float()
            self._kernels_by_shape[query.shape[1], key.shape[1], key.shape[2], value.shape[2]].attend(
                *(rows.ctypes.data, len(rows), tables.ctypes.data, cache.keys.data_ptr(), cache.values.data_ptr()),
                *(query.data_ptr(), query.stride(0), key.data_ptr(), key.stride(0), value.data_ptr(), value.stride(0)),
                *(output.data_ptr(), scale, variant.cap or 0, _address(sinks), torch.get_num_threads()),
            )
            return output

        return attend


class _NativeStepping:
    """Has the job of `Stepping`."""

    def __init__(self, kernels: ctypes.CDLL, dtype: torch.dtype, cache: Cache, places: Tensor) -> None:
        self._kernels, self._dtype, self._stores, self._places = kernels, dtype, iter(cache.states), places

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs, taps = x.to(self._dtype).contiguous(), weight.T.contiguous().float()
        output, bias = torch.empty_like(inputs), None if bias is None else bias.float()
        self._kernels.convolve(
            *(next(self._stores).states.data_ptr(), self._places.data_ptr(), *x.shape, len(taps)),
            *(inputs.data_ptr(), taps.data_ptr(), _address(bias), output.data_ptr()),
        )
        return output.to(x.dtype)

    def scan(self, inputs: ScanInputs) -> Tensor:
        heads, key_size, value_size = inputs.state_shape
        tensors = [x.float().contiguous() for x in inputs.tensors]
        output = torch.empty(inputs.value.shape, dtype=torch.float32)
        self._kernels.scan(
            *(next(self._stores).states.data_ptr(), self._places.data_ptr(), len(output), heads),
            *(heads // inputs.key.shape[1], key_size, value_size, *(x.data_ptr() for x in tensors)),
            *(inputs.delta, output.data_ptr(), torch.get_num_threads()),
        )
        return output


class _Operations(Operations):
    def __init__(self, kernels: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._kernels, self._dtype, self._has_linear = kernels, dtype, bool(kernels.has_linear())

    def copies(self, layer: nn.Linear) -> bool:
        return not (
            self._has_linear and layer.weight.is_contiguous() and all(n % _BLOCK == 0 for n in layer.weight.shape)
        )

    def linear(self, rows: int, *layers: nn.Linear) -> Linear:
        return super().linear(rows, *layers) if any(map(self.copies, layers)) else _OwnLinear(self._kernels, layers)

    def normed(self, norm: Any, x: Tensor) -> Tensor:
        if not x.dtype == norm.weight.dtype == self._dtype or x.shape[-1] % _BLOCK:
            return super().normed(norm, x)
        x, size = x.contiguous(), x.shape[-1]
        output, weight, (epsilon, centred) = torch.empty_like(x), norm.weight.data_ptr(), form_of(norm)
        self._kernels.normalise(x.data_ptr(), x.numel() // size, size, weight, centred, epsilon, output.data_ptr())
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
