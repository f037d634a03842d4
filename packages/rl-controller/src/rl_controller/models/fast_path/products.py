"""Attention as plain matrix products, which on a CPU are several times as fast in bfloat16 as torch's fused kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_ROUNDABLE = 32
_QUERIES, _SCORES = 128, 2**21


def scores_of(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """On [batch, tokens, size]. Some models' scores are in the hundreds, where bfloat16 has only whole numbers.

    A CPU has no bfloat16 product with a float32 result, so there scores are rounded if all of them are small.
    """
    if query.dtype != torch.float32 and query.is_cuda:
        return torch.bmm(query, key.mT, out_dtype=torch.float32).mul_(scale)
    if query.dtype != torch.float32 and query.is_cpu:
        scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scale)
        if all(abs(extreme.item()) < _ROUNDABLE for extreme in scores.aminmax()):
            return scores
    return torch.baddbmm(query.new_empty(()).float(), query.float(), key.float().mT, beta=0, alpha=scale)


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Has the job of `fused_attention`, where there is no gradient."""
    sequences, tokens, heads = len(query), query.shape[1], key.shape[2]
    # The query heads that share a key head stand in for tokens, so that one product serves them all.
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query.unflatten(2, (heads, -1)), key, value))
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    for queries, keys, probabilities in _tiles(query, key, scale):
        output[queries].flatten(1, 2).copy_(probabilities @ value[keys])
    return output.view(sequences, heads, tokens, -1).transpose(1, 2).reshape(sequences, tokens, -1, value.shape[-1])


def _tiles(query: Tensor, key: Tensor, scale: float) -> Iterator[tuple[Any, Any, Tensor]]:
    """Some queries' places, those of the keys that they see, and their probabilities."""
    batch, tokens, sharing, _ = query.shape
    for start in range(0, tokens, _QUERIES):
        count = min(_QUERIES, tokens - start)
        seen = key.shape[1] - tokens + start + count
        later = query.new_full((count, count), -torch.inf).triu_(1).repeat_interleave(sharing, 0)
        step = max(_SCORES // (count * sharing * seen), 1)
        for rows in (slice(first, first + step) for first in range(0, batch, step)):
            queries, keys = (rows, slice(start, start + count)), (rows, slice(seen))
            scores = scores_of(query[queries].flatten(1, 2), key[keys], scale)
            scores[..., -count:].add_(later)
            yield queries, keys, scores.softmax(-1).to(query.dtype)
