"""Attention over packed tokens in which several runs continue the same earlier ones."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_controller.models.fast_path import CAUSAL, Span, Variant, fused_attention
from rl_engines.tiles import Tile, attend_by_tiles, tiles_of
from rl_engines.transfer import send


class Branch(NamedTuple):
    """Tokens, by their places in the packed row, that see all of `stem` and each other causally."""

    stem: NDArray[np.int64]
    own: range


class TreeAttention:
    """A row's branches, which lie depth first. Calling it attends with no compiler: by tiles on a CPU, else by blocks.

    Attributes:
        depths: Each token's place in its sequences.
    """

    def __init__(self, branches: list[Branch]) -> None:
        self._branches = [branch for branch in branches if branch.own]
        shifts = [len(stem) - own.start for stem, own in self._branches]
        self.depths = np.repeat(shifts, [len(own) for _, own in self._branches])
        self.depths += np.arange(len(self.depths))
        self._blocks: _Blocks | None = None
        self._tiles: dict[Span, list[Tile]] = {}

    @functools.cached_property
    def ends(self) -> NDArray[np.int32]:
        """The tokens that see a token are those from it up to its end, which is the whole mask."""
        ends = np.empty(len(self.depths), np.int32)
        for stem, own in self._branches:
            ends[stem] = ends[own.start : own.stop] = own.stop
        return ends

    @property
    def previous(self) -> NDArray[np.int64]:
        """For each token, the place of the one before it in its sequences, or -1."""
        previous = np.arange(len(self.depths)) - 1
        for stem, own in self._branches:
            previous[own.start] = stem[-1] if len(stem) else -1
        return previous

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
    ) -> Tensor:
        if not query.is_cpu:
            return self.by_blocks(query, key, value, scale, variant)
        if variant.span not in self._tiles:
            self._tiles[variant.span] = tiles_of(self.ends, self.depths, variant.span, query)
        return attend_by_tiles(self._tiles[variant.span], query, key, value, scale, variant)

    def by_blocks(self, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant) -> Tensor:
        blocks = self._blocks = self._blocks or _Blocks(self._branches, query.device)
        # Each branch gets a copy of its stem's keys and values. Where those would dwarf the layer's other
        # activations (long prompts, many short responses), the backward pass gathers them again. Without a fused
        # kernel the same goes for the probabilities.
        if torch.is_grad_enabled() and (len(blocks.keys) > 8 * len(key) or variant.changes_softmax):
            output: Tensor = checkpoint(blocks.attend, query, key, value, scale, variant, use_reentrant=False)
            return output
        return blocks.attend(query, key, value, scale, variant)


class _Blocks:
    """Gathers branches into rectangular blocks and runs causal attention on each.

    A block holds branches with equally long stems, padded on the right to the longest, so it needs no mask beyond
    the causal one. One gather serves all blocks, because each gather costs a full-sized gradient.
    """

    def __init__(self, branches: list[Branch], place: torch.device) -> None:
        self._shapes: list[tuple[int, int, int]] = []
        queries, keys, done = [], [], 0
        results = np.empty(branches[-1].own.stop, np.int64)
        for block in _blocks(branches):
            stem, width = len(block[0].stem), len(block[0].own)
            for branch in block:
                own = np.arange(branch.own.start, branch.own.start + width).clip(max=branch.own[-1])
                queries.append(own)
                keys += [branch.stem, own]
                results[branch.own.start : branch.own.stop] = np.arange(done, done + len(branch.own))
                done += width
            self._shapes.append((len(block), width, stem + width))
        indices = np.concatenate(queries), np.concatenate(keys), results
        self._queries, self.keys, self._results = (send(torch.from_numpy(index), place) for index in indices)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant) -> Tensor:
        query_sizes = [rows * width for rows, width, _ in self._shapes]
        key_sizes = [rows * length for rows, _, length in self._shapes]
        queries = query.index_select(0, self._queries).split(query_sizes)
        keys, values = (x.index_select(0, self.keys).split(key_sizes) for x in (key, value))
        outputs = []
        for (rows, _, _), *block in zip(self._shapes, queries, keys, values, strict=True):
            q, k, v = (x.unflatten(0, (rows, -1)) for x in block)
            outputs.append(fused_attention(q, k, v, scale, variant).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._results)


def _blocks(branches: list[Branch]) -> list[list[Branch]]:
    """Each block starts with its longest branch, and at most a quarter of any row in it is padding."""
    by_stem: dict[int, list[list[Branch]]] = defaultdict(list)
    for branch in sorted(branches, key=lambda branch: -len(branch.own)):
        blocks = by_stem[len(branch.stem)]
        if not blocks or 4 * len(branch.own) < 3 * len(blocks[-1][0].own):
            blocks.append([])
        blocks[-1].append(branch)
    return [block for blocks in by_stem.values() for block in blocks]
