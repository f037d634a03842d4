"""Attention over a tree of packed tokens on a CPU: matrix products for a tile of queries and the keys that it sees.

Tiles have few distinct shapes, because the CPU's library builds a kernel for each new one. What runs for each tile
keeps to functions that are not written in Python, such as `torch.unflatten` rather than the tensor's method.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rl_controller.models import compat
from rl_controller.models.fast_path import scores_of

_QUERIES, _KEY_STEP = 128, 32
_NARROW, _NARROW_QUERIES = 128, 384
"""A model narrower than this takes larger tiles, or the Python around one outweighs its work."""
_KEPT = 12
"""A tile keeps its probabilities for the backward pass if it has at most this many keys for each number in a head."""


@dataclass(frozen=True)
class Tile:
    queries: slice
    runs: list[slice]
    """Its keys. The last run goes on past the queries to a round number of keys."""
    lengths: list[int]
    """Those of the runs."""
    mask: Tensor
    """Added to the last keys' scores, as [queries, 1, keys]. All queries see the keys before those."""

    def keys_of(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, run] for run in self.runs], dim=1)

    def add_to(self, total: Tensor, part: Tensor) -> None:
        """Both have the keys as their last axis."""
        for run, own in zip(self.runs, part.split_with_sizes(self.lengths, -1), strict=True):
            total[..., run].add_(own)

    def probabilities(self, query: Tensor, key: Tensor, scale: float) -> Tensor:
        scores = scores_of(query, key, scale)
        torch.unflatten(scores, 1, (self.mask.shape[0], -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        return scores.softmax(-1).to(query.dtype)


def tiles_of(ends: NDArray[np.int32], depths: NDArray[np.int64], window: int | None, query: Tensor) -> list[Tile]:
    """For queries of this width and type."""
    count, tiles, dtype = len(ends), [], query.dtype
    size = _NARROW_QUERIES if query.shape[1:].numel() < _NARROW else _QUERIES
    ends, depths = np.pad(ends, (0, _KEY_STEP)), np.pad(depths, (0, _KEY_STEP))
    for start in range(0, count, size):
        stop = min(start + size, count)
        seen = ends[:stop] > start
        if window:
            seen &= depths[start:stop].min() - depths[:stop] < window
        keys = seen.nonzero()[0]
        keys = np.concatenate([keys, stop + np.arange(-len(keys) % _KEY_STEP)])
        queries = np.arange(start, stop)[:, None]
        first = 0 if window else int(((keys >= start) | (ends[keys] < stop)).argmax())
        sees = (keys[first:] <= queries) & (queries < ends[keys[first:]])
        if window:
            sees &= depths[queries] - depths[keys] < window
        mask = torch.zeros(sees.shape, dtype=dtype).masked_fill_(torch.from_numpy(~sees), -torch.inf)
        tiles.append(Tile(slice(start, stop), *_runs_of(keys), mask[:, None]))
    return tiles


def _runs_of(keys: NDArray[np.int64]) -> tuple[list[slice], list[int]]:
    """The stretches of consecutive numbers, and their lengths."""
    gaps = (keys[1:] - keys[:-1] > 1).nonzero()[0]
    starts, stops = np.concatenate([keys[:1], keys[gaps + 1]]), np.concatenate([keys[gaps], keys[-1:]]) + 1
    return list(map(slice, starts.tolist(), stops.tolist())), (stops - starts).tolist()


def attend_by_tiles(tiles: list[Tile], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """On [tokens, heads, size]."""
    output: Tensor = _Tiled.apply(tiles, query, key, value, scale)
    return output


def _rows(x: Tensor, tile: Tile, heads: int) -> Tensor:
    """The query heads that share a key head stand in for tokens, so that one product serves them all."""
    return torch.unflatten(x[tile.queries], 1, (heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _put(x: Tensor, tile: Tile, rows: Tensor) -> None:
    own = torch.unflatten(x[tile.queries], 1, (rows.shape[0], -1)).transpose(0, 1)
    own.copy_(rows.view(own.shape))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        key, value = (F.pad(x.transpose(0, 1), (0, 0, 0, _KEY_STEP)).contiguous() for x in (key, value))
        output, kept = query.new_empty(*query.shape[:2], value.shape[-1]), []
        for tile in tiles:
            probabilities = tile.probabilities(_rows(query, tile, key.shape[0]), tile.keys_of(key), scale)
            _put(output, tile, torch.bmm(probabilities, tile.keys_of(value)))
            keeps = any(ctx.needs_input_grad) and probabilities.shape[-1] <= _KEPT * query.shape[-1]
            kept.append(probabilities if keeps else None)
        ctx.tiles, ctx.scale = tiles, scale
        ctx.save_for_backward(query, key, value, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        # These are transposed, since a product is slow if its large side on the left is.
        grad_key, grad_value = (x.new_zeros(x.mT.shape, dtype=torch.float32) for x in (key, value))
        for tile, probabilities in zip(ctx.tiles, kept, strict=True):
            queries, own, keys = (
                _rows(query, tile, key.shape[0]),
                _rows(gradient, tile, key.shape[0]),
                tile.keys_of(key),
            )
            if probabilities is None:
                probabilities = tile.probabilities(queries, keys, ctx.scale)
            tile.add_to(grad_value, torch.bmm(own.mT, probabilities))
            grad_scores = torch.bmm(own, tile.keys_of(value).mT)
            grad_scores = compat.softmax_backward(grad_scores, probabilities, -1, query.dtype)
            _put(grad_query, tile, torch.bmm(grad_scores, keys))
            tile.add_to(grad_key, torch.bmm(queries.mT, grad_scores))
        grad_key, grad_value = (
            x.to(key.dtype)[..., : len(query)].permute(2, 0, 1).contiguous()
            for x in (grad_key.mul_(ctx.scale), grad_value)
        )
        return None, grad_query.mul_(ctx.scale), grad_key, grad_value, None
