"""Preallocated keys and values, and the attention that reads them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

Ids = tuple[int, ...]


class Extent(NamedTuple):
    slots: int = 0
    tokens: int = 0

    @property
    def size(self) -> int:
        return self.slots * self.tokens

    def union(self, other: "Extent") -> "Extent":
        return Extent(max(self.slots, other.slots), max(self.tokens, other.tokens))


class Store:
    """Each layer's keys and values as [slots, heads, tokens, size]. Slots in use are the first ones.

    Unused places hold zeros or earlier samples' numbers, never arbitrary bits: a mask doesn't hide a NaN.
    """

    def __init__(self) -> None:
        self.extent = Extent()
        self._layers: dict[nn.Module, list[Tensor]] = {}

    def of(self, layer: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """The layer's two tensors. Its first keys and values, as [tokens, heads, size], show what to allocate."""
        if layer not in self._layers:
            self._layers[layer] = [self._zeros(x) for x in (key, value)]
        return self._layers[layer]

    def resize(self, extent: Extent) -> None:
        """Keeps what lies within both extents. Layers move one at a time, so the cache never exists twice."""
        if extent == self.extent:
            return
        slots, tokens = map(min, extent, self.extent)
        self.extent = extent
        for tensors in self._layers.values():
            for index, old in enumerate(tensors):
                tensors[index] = self._zeros(old)
                tensors[index][:slots, :, :tokens] = old[:slots, :, :tokens]

    def remove[T](self, occupants: list[T], leaving: set[T], tokens: int) -> None:
        """Fills the slots of those `leaving` from the end, here and in `occupants`. Only `tokens` places are moved."""
        count = len(occupants) - len(leaving)
        holes = [slot for slot in range(count) if occupants[slot] in leaving]
        movers = [slot for slot in range(count, len(occupants)) if occupants[slot] not in leaving]
        for hole, mover in zip(holes, movers, strict=True):
            occupants[hole] = occupants[mover]
            if tensors := [x[:, :, :tokens] for pair in self._layers.values() for x in pair]:
                torch._foreach_copy_([x[hole] for x in tensors], [x[mover] for x in tensors])
        del occupants[count:]

    def copy(self, slot: int, tokens: int) -> list[Tensor]:
        return [x[slot, :, :tokens].clone() for pair in self._layers.values() for x in pair]

    def restore(self, slot: int, copies: list[Tensor]) -> None:
        # A copy of no tokens may be older than the tensors.
        for x, saved in zip((x for pair in self._layers.values() for x in pair), copies, strict=False):
            x[slot, :, : saved.shape[1]] = saved

    def _zeros(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.extent.slots, like.shape[1], self.extent.tokens, like.shape[-1])


class Shelf:
    """Copies of the keys and values of finished rows that may be continued, and of their prompts."""

    def __init__(self) -> None:
        self.tokens = 0
        self.rows: dict[Ids, list[tuple[Ids, list[Tensor]]]] = {}
        self._prompts: dict[Ids, tuple[list[Tensor], Tensor]] = {}

    def put_row(self, prompt: Ids, ids: Ids, copies: list[Tensor]) -> None:
        self.rows[prompt] = [*self.rows.pop(prompt, []), (ids, copies)]
        self.tokens += len(ids)

    def put_prompt(self, prompt: Ids, copies: list[Tensor], logits: Tensor) -> None:
        self._prompts[prompt] = copies, logits
        self.tokens += len(prompt)

    def take_row(self, prompt: Ids, history: Ids) -> tuple[Ids, list[Tensor]]:
        """The longest row that `history` extends, which may be an empty one."""
        fitting = [
            (len(ids), index)
            for index, (ids, _) in enumerate(self.rows.get(prompt, ()))
            if len(ids) < len(history)
            and (not ids or (ids[-1] == history[len(ids) - 1] and ids == history[: len(ids)]))
        ]
        return self._pop(prompt, max(fitting)[1]) if fitting else ((), [])

    def take_prompt(self, prompt: Ids) -> tuple[list[Tensor], Tensor] | None:
        if prompt in self._prompts:
            self.tokens -= len(prompt)
        return self._prompts.pop(prompt, None)

    def trim(self, tokens: int) -> None:
        """Forgets the rows of the prompt that has waited longest, and so on, until only `tokens` are held."""
        while self.rows and self.tokens > tokens:
            self._pop(next(iter(self.rows)), 0)

    def _pop(self, prompt: Ids, index: int) -> tuple[Ids, list[Tensor]]:
        ids, copies = self.rows[prompt].pop(index)
        self.tokens -= len(ids)
        if not self.rows[prompt]:
            del self.rows[prompt]
            self.take_prompt(prompt)
        return ids, copies


def length_mask(lengths: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """What to add to [slots, heads, queries, `width`] scores so that each slot sees only its own length."""
    beyond = torch.arange(width, device=lengths.device) >= lengths[:, None]
    return torch.zeros_like(beyond, dtype=dtype).masked_fill_(beyond, -torch.inf)[:, None, None]
