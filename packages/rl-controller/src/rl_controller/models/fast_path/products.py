"""Attention as plain matrix products, which on a CPU are several times as fast in bfloat16 as torch's fused kernel.

They also implement soft caps and sinks, which that kernel doesn't.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_controller.models.fast_path.spans import FULL, Span

_ROUNDABLE = 32
_QUERIES, _SCORES = 128, 2**21
_SCORES_ON_A_GPU = 2**26


class Variant(NamedTuple):
    """How a layer's attention differs from a causal softmax."""

    span: Span = FULL
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""
    sinks: Tensor | None = None
    """For each query head, the score of one more key, whose value is 0."""

    @property
    def changes_softmax(self) -> bool:
        return self.cap is not None or self.sinks is not None


CAUSAL = Variant()


def scores_of(query: Tensor, key: Tensor, scale: float, cap: float | None = None) -> Tensor:
    """On [batch, tokens, size]. Some models' scores are in the hundreds, where bfloat16 has only whole numbers.

    A CPU has no bfloat16 product with a float32 result, so there scores are rounded if all of them are small.
    """
    if cap is not None:
        return scores_of(query, key, scale).float().div_(cap).tanh_() * cap
    if query.dtype != torch.float32 and query.is_cuda and not torch.is_grad_enabled():
        return torch.bmm(query, key.mT, out_dtype=torch.float32).mul_(scale)
    if query.dtype != torch.float32 and query.is_cpu:
        scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scale)
        if all(abs(extreme.item()) < _ROUNDABLE for extreme in scores.aminmax()):
            return scores
    return torch.baddbmm(query.new_empty(()).float(), query.float(), key.float().mT, beta=0, alpha=scale)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Over the last axis. `sinks` broadcast against the others."""
    if sinks is None:
        return scores.softmax(-1)
    return scores.softmax(-1) * (scores.float().logsumexp(-1) - sinks).sigmoid()[..., None]


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL) -> Tensor:
    """Has the job of `fused_attention`. For a gradient it keeps every probability."""
    sequences, tokens, heads = len(query), query.shape[1], key.shape[2]
    # The query heads that share a key head stand in for tokens, so that one product serves them all.
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query.unflatten(2, (heads, -1)), key, value))
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if variant.sinks is not None:
        variant = variant._replace(sinks=variant.sinks.view(heads, -1).repeat(sequences, 1))
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    for queries, keys, probabilities in _tiles(query, key, scale, variant):
        output[queries].flatten(1, 2).copy_(probabilities @ value[keys])
    return output.view(sequences, heads, tokens, -1).transpose(1, 2).reshape(sequences, tokens, -1, value.shape[-1])


def _tiles(query: Tensor, key: Tensor, scale: float, variant: Variant) -> Iterator[tuple[Any, Any, Tensor]]:
    """Some queries' places, those of the keys that they see, and their probabilities."""
    batch, tokens, sharing, _ = query.shape
    span, most_scores = variant.span, _SCORES if query.is_cpu else _SCORES_ON_A_GPU
    for start in range(0, tokens, _QUERIES):
        count = min(_QUERIES, tokens - start)
        stop = key.shape[1] - tokens + start + count
        first = span.first(stop - count)
        # All queries see the keys before the last `count`, unless some of those lie behind the last query's span.
        masked = first if span.first(stop - 1) > first else stop - count
        hidden = ~seen_keys(span, range(stop - count, stop), range(masked, stop), query.device)
        mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat_interleave(sharing, 0)
        step = max(most_scores // (count * sharing * (stop - first)), 1)
        for rows in (slice(row, row + step) for row in range(0, batch, step)):
            queries, keys = (rows, slice(start, start + count)), (rows, slice(first, stop))
            scores = scores_of(query[queries].flatten(1, 2), key[keys], scale, variant.cap)
            scores[..., masked - first :].add_(mask)
            sinks = None if variant.sinks is None else variant.sinks[rows].repeat(1, count)
            yield queries, keys, softmax_with_sinks(scores, sinks).to(query.dtype)


def seen_keys(span: Span, queries: range, keys: range, device: torch.device) -> Tensor:
    """[queries, keys]: whether one sees the other, by their indices in one sequence."""
    query, key = (torch.arange(indices.start, indices.stop, device=device) for indices in (queries, keys))
    return (span.first(query)[:, None] <= key) & (key <= query[:, None])
