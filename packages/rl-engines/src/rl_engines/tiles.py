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
from rl_controller.models.fast_path import Span, Variant, scores_of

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
        for run, piece in zip(self.runs, part.split_with_sizes(self.lengths, -1), strict=True):
            total[..., run].add_(piece)

    def probabilities(self, scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Those of the keys, and of each query's sink. It overwrites `scores`."""
        torch.unflatten(scores, 1, (self.mask.shape[0], -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        probabilities = scores.softmax(-1)
        if sinks is None:
            return probabilities, None
        log_total = scores.amax(-1).float() - probabilities.amax(-1).float().log()
        odds = sinks.view(len(scores), -1).repeat(1, self.mask.shape[0]) - log_total
        return probabilities.mul_(odds.neg().sigmoid_()[..., None]), odds.sigmoid_()


def tiles_of(ends: NDArray[np.int32], depths: NDArray[np.int64], span: Span, query: Tensor) -> list[Tile]:
    """For queries of this width and type."""
    count, tiles, dtype = len(ends), [], query.dtype
    size = _NARROW_QUERIES if query.shape[1:].numel() < _NARROW else _QUERIES
    ends, depths = np.pad(ends, (0, _KEY_STEP)), np.pad(depths, (0, _KEY_STEP))
    for start in range(0, count, size):
        stop = min(start + size, count)
        seen = ends[:stop] > start
        if span.size:
            seen &= depths[:stop] >= span.first(depths[start:stop].min())
        keys = seen.nonzero()[0]
        keys = np.concatenate([keys, stop + np.arange(-len(keys) % _KEY_STEP)])
        queries = np.arange(start, stop)[:, None]
        first = 0 if span.size else int(((keys >= start) | (ends[keys] < stop)).argmax())
        sees = (keys[first:] <= queries) & (queries < ends[keys[first:]])
        if span.size:
            sees &= depths[keys] >= span.first(depths[queries])
        mask = torch.zeros(sees.shape, dtype=dtype).masked_fill_(torch.from_numpy(~sees), -torch.inf)
        tiles.append(Tile(slice(start, stop), *_runs_of(keys), mask[:, None]))
    return tiles


def _runs_of(keys: NDArray[np.int64]) -> tuple[list[slice], list[int]]:
    """The stretches of consecutive numbers, and their lengths."""
    gaps = (keys[1:] - keys[:-1] > 1).nonzero()[0]
    starts, stops = np.concatenate([keys[:1], keys[gaps + 1]]), np.concatenate([keys[gaps], keys[-1:]]) + 1
    return list(map(slice, starts.tolist(), stops.tolist())), (stops - starts).tolist()


def attend_by_tiles(
    tiles: list[Tile], query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant
) -> Tensor:
    """On [tokens, heads, size]."""
    output: Tensor = _Tiled.apply(tiles, query, key, value, scale, variant.cap, variant.sinks)
    return output


def _rows(x: Tensor, tile: Tile, heads: int) -> Tensor:
    """The query heads that share a key head stand in for tokens, so that one product serves them all."""
    return torch.unflatten(x[tile.queries], 1, (heads, -1)).transpose(0, 1).flatten(1, 2).contiguous()


def _put(x: Tensor, tile: Tile, rows: Tensor) -> None:
    grouped = torch.unflatten(x[tile.queries], 1, (rows.shape[0], -1)).transpose(0, 1)
    grouped.copy_(rows.view(grouped.shape))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tiles: list[Tile],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        key, value = (F.pad(x.transpose(0, 1), (0, 0, 0, _KEY_STEP)).contiguous() for x in (key, value))
        output, kept = query.new_empty(*query.shape[:2], value.shape[-1]), []
        sunk = None if sinks is None else query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
        for tile in tiles:
            scores = scores_of(_rows(query, tile, key.shape[0]), tile.keys_of(key), scale, cap)
            probabilities, of_sinks = tile.probabilities(scores, sinks)
            probabilities = probabilities.to(query.dtype)
            _put(output, tile, torch.bmm(probabilities, tile.keys_of(value)))
            if sunk is not None and of_sinks is not None:
                _put(sunk, tile, of_sinks)
            # A cap's gradient needs the scores, so they are computed again.
            keeps = any(ctx.needs_input_grad) and cap is None and probabilities.shape[-1] <= _KEPT * query.shape[-1]
            kept.append(probabilities if keeps else None)
        ctx.tiles, ctx.scale, ctx.cap = tiles, scale, cap
        ctx.save_for_backward(query, key, value, sinks, sunk, None if sinks is None else output, *kept)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, sunk, output, *kept = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        # These are transposed, since a product is slow if its large side on the left is.
        grad_key, grad_value = (x.new_zeros(x.mT.shape, dtype=torch.float32) for x in (key, value))
        for tile, probabilities in zip(ctx.tiles, kept, strict=True):
            queries, grad_output = _rows(query, tile, key.shape[0]), _rows(gradient, tile, key.shape[0])
            keys, slopes = tile.keys_of(key), None
            if probabilities is None:
                scores = scores_of(queries, keys, ctx.scale, ctx.cap)
                if ctx.cap is not None:
                    slopes = 1 - (scores / ctx.cap).square_()
                probabilities = tile.probabilities(scores, sinks)[0].to(query.dtype)
            tile.add_to(grad_value, torch.bmm(grad_output.mT, probabilities))
            grad_scores = torch.bmm(grad_output, tile.keys_of(value).mT)
            grad_scores = compat.softmax_backward(grad_scores, probabilities, -1, query.dtype)
            if slopes is not None:
                grad_scores.mul_(slopes)
            _put(grad_query, tile, torch.bmm(grad_scores, keys))
            tile.add_to(grad_key, torch.bmm(queries.mT, grad_scores))
        grad_key, grad_value = (
            x.to(key.dtype)[..., : len(query)].permute(2, 0, 1).contiguous()
            for x in (grad_key.mul_(ctx.scale), grad_value)
        )
        grad_sinks = None if sinks is None else -(sunk * gradient * output).sum((0, 2))
        return None, grad_query.mul_(ctx.scale), grad_key, grad_value, None, None, grad_sinks
