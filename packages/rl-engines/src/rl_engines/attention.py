"""Attention over packed tokens in which several runs continue the same earlier ones."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_controller.models.attention import fused_attention


class Branch(NamedTuple):
    """Tokens, by their places in the packed row, that see all of `stem` and each other causally."""

    stem: Tensor
    own: range


class TreeAttention:
    """Gathers branches into rectangular blocks and runs causal attention on each.

    A block holds branches with equally long stems, padded on the right to the longest, so it needs no mask beyond
    the causal one. One gather serves all blocks, because each gather costs a full-sized gradient.
    """

    def __init__(self, branches: list[Branch], device: torch.device) -> None:
        self._shapes: list[tuple[int, int, int]] = []
        queries, keys = [], []
        results = torch.empty(sum(len(branch.own) for branch in branches), dtype=torch.long)
        done = 0
        for block in _blocks(branches):
            stem, width = len(block[0].stem), len(block[0].own)
            for branch in block:
                own = torch.arange(branch.own.start, branch.own.start + width).clamp_(max=branch.own[-1])
                queries.append(own)
                keys += [branch.stem, own]
                results[branch.own.start : branch.own.stop] = torch.arange(done, done + len(branch.own))
                done += width
            self._shapes.append((len(block), width, stem + width))
        self._queries, self._keys = torch.cat(queries).to(device), torch.cat(keys).to(device)
        self._results = results.to(device)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Each branch gets a copy of its stem's keys and values. Where those would dwarf the layer's other
        # activations (long prompts, many short responses), the backward pass gathers them again.
        if torch.is_grad_enabled() and len(self._keys) > 8 * len(key):
            output: Tensor = checkpoint(self._attend, query, key, value, scale, use_reentrant=False)
            return output
        return self._attend(query, key, value, scale)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query_sizes = [rows * width for rows, width, _ in self._shapes]
        key_sizes = [rows * length for rows, _, length in self._shapes]
        queries = query.index_select(0, self._queries).split(query_sizes)
        keys, values = (x.index_select(0, self._keys).split(key_sizes) for x in (key, value))
        outputs = []
        for (rows, _, _), *block in zip(self._shapes, queries, keys, values, strict=True):
            q, k, v = (x.unflatten(0, (rows, -1)) for x in block)
            outputs.append(fused_attention(q, k, v, scale).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._results)


def _blocks(branches: list[Branch]) -> list[list[Branch]]:
    """Each block starts with its longest branch, and at most a quarter of any row in it is padding."""
    by_stem: dict[int, list[list[Branch]]] = defaultdict(list)
    for branch in sorted((branch for branch in branches if branch.own), key=lambda branch: -len(branch.own)):
        blocks = by_stem[len(branch.stem)]
        if not blocks or 4 * len(branch.own) < 3 * len(blocks[-1][0].own):
            blocks.append([])
        blocks[-1].append(branch)
    return [block for blocks in by_stem.values() for block in blocks]
