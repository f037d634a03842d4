"""The tensors of the cache: the attention layers' keys and values in pages, and the recurrent layers' states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.fast_path import CAUSAL, ScanInputs, Span, Variant, upload
from rl_rollout.local.layout import Layout
from rl_rollout.local.pages import PAGE
from rl_rollout.local.pools import Memory
from rl_rollout.local.seats import Integers


class Store:
    """Some tensors of one layer, whose first axis is the places of one pool.

    Attributes:
        addresses: Where they are. Kernels look here, so the cache can grow and be freed under a graph that stays.
    """

    def __init__(self, pool: int, *tensors: Tensor) -> None:
        self.pool, self.tensors = pool, list(tensors)
        self.addresses = tensors[0].new_zeros(len(tensors), dtype=torch.int64)

    def resize(self, places: int) -> None:
        for index, old in enumerate(self.tensors):
            self.tensors[index] = old.new_empty_strided((places, *old.shape[1:]), old.stride()).zero_()
            self.tensors[index][: len(old)] = old[:places]
        self.addresses.copy_(torch.tensor([x.data_ptr() for x in self.tensors]), non_blocking=True)


class LayerCache(Store):
    @property
    def keys(self) -> Tensor:
        """[pages, key heads, PAGE, size], as are the values."""
        return self.tensors[0]

    @property
    def values(self) -> Tensor:
        return self.tensors[1]


class LayerStates(Store):
    @property
    def states(self) -> Tensor:
        """In float32: [places, heads, key size, value size], or for a convolution [places, taps - 1, channels]."""
        return self.tensors[0]


class Cache:
    """It grows with the memory in use. Unwritten places hold zeros or old numbers, since a mask doesn't hide a NaN.

    Attributes:
        layers: One for each attention layer, in the order in which the model runs them. Layers that use the same keys
            and values have the same.
        states: One for each convolution and each scan, in that order too.
        spans: That of each pool of pages.
        head_shapes: The query heads, key heads, key size and value size that layers have.
        sizes: How many places each pool has now. The states' pool is the last.
    """

    def __init__(self, model: CausalLM) -> None:
        self._device, measuring = model.device.place, _Measuring()
        model.hidden(model.tensor([model.probe_ids(2)]), measuring.attend, recurrence=measuring)
        self.layers, self.spans, self.head_shapes = measuring.layers, measuring.spans, measuring.head_shapes
        self.states = [LayerStates(len(self.spans), states) for states in measuring.states]
        self._stores: list[Store] = [*dict.fromkeys(self.layers), *self.states]
        self._unit_bytes = [0] * (len(self.spans) + 1)
        for store in self._stores:
            self._unit_bytes[store.pool] += sum(x.shape[1:].numel() * x.itemsize for x in store.tensors)
        self.sizes, self._last_sizes = [0] * len(self._unit_bytes), [0] * len(self._unit_bytes)
        self.memory = self.new_memory(0)

    def new_memory(self, max_bytes: int) -> Memory:
        """Starts anew, with nothing held. The tensors follow what is taken from it at each `reserve`."""
        self.memory = Memory(self._unit_bytes, max_bytes)
        return self.memory

    def transpose_keys(self) -> None:
        """From now on a page's keys lie in memory as [size, PAGE]. Their shape stays."""
        for layer in self.layers:
            layer.tensors[0] = layer.keys.mT.new_zeros(layer.keys.mT.shape).mT

    def in_pools(self, layout: Layout) -> list[Layout]:
        """Valid until the next `reserve`, as are `state_places`."""
        return [layout.in_pool(pool.places, span) for pool, span in zip(self.memory.pools, self.spans, strict=False)]

    def state_places(self, states: Sequence[int] | Integers) -> Integers:
        places: Integers = self.memory.states.places[states]
        return places

    def clear_states(self, states: list[int]) -> None:
        if states and self.states:
            places = upload(self.state_places(states), self._device)
            for store in self.states:
                store.states.index_fill_(0, places, 0)

    def copy_states(self, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source and a target."""
        if pairs and self.states:
            self._copy(len(self.spans), *self.state_places(np.array(pairs).T))

    def reserve(self) -> None:
        """Makes room for all that is taken, and within the budget for more, so that it seldom has to be copied."""
        pools, max_bytes = self.memory.pools, self.memory.max_bytes
        if all(pool.extent <= size for pool, size in zip(pools, self.sizes, strict=True)):
            return
        sizes = [
            size if pool.extent <= size else max(2 * pool.extent, last)
            for pool, size, last in zip(pools, self.sizes, self._last_sizes, strict=True)
        ]
        if np.dot(sizes, self._unit_bytes) > max_bytes:
            sizes = self._divide_anew()
        # Those that shrink come first.
        for index in np.argsort(np.subtract(sizes, self.sizes)).tolist():
            if sizes[index] != self.sizes[index]:
                self._resize(index, sizes[index])

    def free(self) -> None:
        if any(self.sizes):
            self._last_sizes = list(self.sizes)
        # Also if `sizes` is still 0: the first layers may have grown, and memory run out.
        for store in self._stores:
            if len(store.tensors[0]):
                store.resize(0)
        self.sizes = [0] * len(self.sizes)

    def _divide_anew(self) -> list[int]:
        """Closes the gaps in each pool, and returns sizes that give each an equal part of the budget that is left."""
        pools = self.memory.pools
        for index, pool in enumerate(pools):
            old, new = pool.compact()
            written = old < self.sizes[index]
            self._copy(index, old[written], new[written])
        spare = max(self.memory.max_bytes - sum(pool.extent * pool.unit_bytes for pool in pools), 0)
        each = spare // int(np.count_nonzero(self._unit_bytes))
        return [pool.extent + (each // pool.unit_bytes if pool.unit_bytes else 0) for pool in pools]

    def _copy(self, pool: int, sources: Integers, targets: Integers) -> None:
        if len(sources):
            source, target = upload(sources, self._device), upload(targets, self._device)
            for tensor in (x for store in self._stores if store.pool == pool for x in store.tensors):
                tensor[target] = tensor[source]

    def _resize(self, pool: int, places: int) -> None:
        """Layers move one at a time, so the cache never exists twice."""
        for store in self._stores:
            if store.pool == pool:
                store.resize(places)
        self.sizes[pool] = places


class _Measuring:
    """Stands in for the attention and the recurrence of one pass, and notes what each layer would keep."""

    def __init__(self) -> None:
        self.layers, self.spans, self.states = list[LayerCache](), list[Span](), list[Tensor]()
        self.head_shapes: set[tuple[int, int, int, int]] = set()
        self._by_keys: dict[tuple[torch.UntypedStorage, Span], LayerCache] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
    ) -> Tensor:
        if variant.span not in self.spans:
            self.spans.append(variant.span)
        keys, values = (x.new_zeros(0, x.shape[1], PAGE, x.shape[2]) for x in (key, value))
        cache = LayerCache(self.spans.index(variant.span), keys, values)
        self.layers.append(self._by_keys.setdefault((key.untyped_storage(), variant.span), cache))
        self.head_shapes.add((query.shape[1], key.shape[1], key.shape[2], value.shape[2]))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.states.append(x.new_zeros(0, weight.shape[1] - 1, x.shape[1], dtype=torch.float32))
        return x.contiguous()

    def scan(self, inputs: ScanInputs) -> Tensor:
        self.states.append(inputs.value.new_zeros(0, *inputs.state_shape, dtype=torch.float32))
        return inputs.value.contiguous()
