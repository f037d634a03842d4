"""The keys and values of all layers, in pages."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_controller.models import CausalLM
from rl_controller.models.fast_path import causal_attention
from rl_rollout.local.pages import PAGE


class LayerCache(NamedTuple):
    keys: Tensor
    """[pages, key heads, PAGE, size], as are the values."""
    values: Tensor
    addresses: Tensor
    """Where those two are. Kernels look here, so the cache can grow and be freed under a graph that stays."""


class Cache:
    """It grows with the pages in use. Unwritten places hold zeros or old numbers, since a mask doesn't hide a NaN."""

    def __init__(self, model: CausalLM) -> None:
        self.layers: list[LayerCache] = []
        """In the order in which the model runs them."""
        self.query_heads: set[tuple[int, int]] = set()
        """The counts of query heads and of key heads that layers have."""
        self._last_size = 0

        def measure(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = (x.new_zeros(0, x.shape[1], PAGE, x.shape[2]) for x in (key, value))
            self.layers.append(LayerCache(keys, values, key.new_zeros(2, dtype=torch.int64)))
            self.query_heads.add((query.shape[1], key.shape[1]))
            return causal_attention(query, key, value, scale)

        model.hidden(model.tensor([model.probe_ids(2)]), measure)

    @property
    def pages(self) -> int:
        return len(self.layers[0].keys)

    def transpose_keys(self) -> None:
        """From now on a page's keys lie in memory as [size, PAGE]. Their shape stays."""
        self.layers = [layer._replace(keys=layer.keys.mT.new_zeros(layer.keys.mT.shape).mT) for layer in self.layers]

    def reserve(self, pages: int, limit: int) -> None:
        """Makes room for this many pages, and within `limit` for more, so that it seldom has to be copied."""
        if pages > self.pages:
            self._resize(max(pages, min(max(2 * pages, self._last_size), limit)))

    def free(self) -> None:
        if self.pages:
            self._last_size = len(self.layers[-1].keys)  # The first layers may have grown further, and memory run out.
            self._resize(0)

    def _resize(self, pages: int) -> None:
        """Layers move one at a time, so the cache never exists twice."""
        for index, (keys, values, addresses) in enumerate(self.layers):
            keys, values = _resized(keys, pages), _resized(values, pages)
            addresses.copy_(torch.tensor([keys.data_ptr(), values.data_ptr()]), non_blocking=True)
            self.layers[index] = LayerCache(keys, values, addresses)


def _resized(old: Tensor, pages: int) -> Tensor:
    new = old.new_empty_strided((pages, *old.shape[1:]), old.stride()).zero_()
    new[: len(old)] = old[:pages]
    return new
