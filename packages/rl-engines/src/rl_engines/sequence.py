"""Ulysses sequence parallelism: each rank holds a slice of the packed row, and where tokens meet, of the heads."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models.fast_path import CAUSAL, Recurrence, ScanInputs, Variant
from rl_engines.inputs import Inputs


@dataclass(frozen=True)
class SlicedInputs(Inputs):
    """`sources` are places in this rank's slice, and `labels` are an equal part of all, wherever they lie."""

    group: dist.ProcessGroup
    sends: list[int]
    receives: list[int]

    def select(self, hidden: Tensor) -> Tensor:
        # Without this exchange, a rank that holds a prompt would wait while the others run the head.
        chosen: Tensor = _Exchange.apply(super().select(hidden), self.sends, self.receives, self.group)
        return chosen

    def spread(self, scores: Tensor) -> Tensor:
        return super().spread(_Join.apply(scores, self.group))


def sliced(whole: Inputs, group: dist.ProcessGroup, attend: Callable[..., Tensor], positions: bool) -> SlicedInputs:
    """This rank's part of a packed row that is still on the host. Its length must be a multiple of the group's size.

    `attend` has the job of `attend_across_ranks`. Without `positions` the position ids stay whole.
    """
    rank, size = group.rank(), group.size()
    width, each = whole.ids.shape[1] // size, -(-len(whole.labels) // size)
    # The last label is repeated to fill the parts. No slot points to the repeats.
    filled = torch.arange(each * size).clamp_(max=len(whole.labels) - 1)
    sources, labels = whole.sources[filled], whole.labels[filled]
    holders = (sources // width).view(size, each)
    local = slice(rank * width, (rank + 1) * width)
    keywords: dict[str, Any] = {
        "position_ids": whole.keywords["position_ids"][..., local if positions else slice(None)],
        "attention": functools.partial(attend, whole.keywords["attention"], group),
    }
    if recurrence := whole.keywords.get("recurrence"):
        keywords["recurrence"] = RecurrenceAcrossRanks(recurrence, group)
    if shown := whole.keywords.get("shown"):
        # Their masks then mark this slice's tokens, and a rank encodes only the pictures that those are of.
        keywords["shown"] = [(start - local.start, media) for start, media in shown]
    return SlicedInputs(
        ids=whole.ids[:, local],
        keywords=keywords,
        sources=sources[holders.flatten() == rank] - local.start,
        labels=labels[rank * each : (rank + 1) * each],
        slots=whole.slots,
        places=whole.places,
        group=group,
        sends=(holders == rank).sum(1).tolist(),
        receives=holders[rank].bincount(minlength=size).tolist(),
    )


def attend_across_ranks(
    attention: Callable[..., Tensor],
    group: dist.ProcessGroup,
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    variant: Variant = CAUSAL,
) -> Tensor:
    """From this rank's tokens to its heads, through `attention` over the whole row, and back."""
    heads = query.shape[1]
    (query,), (key, value) = _to_heads(group, [query], [key, value])
    if variant.sinks is not None:
        variant = variant._replace(sinks=_heads_of_rank(group, variant.sinks))
    return _to_tokens(group, attention(layer, query, key, value, scale, variant), heads)


@dataclass(frozen=True)
class RecurrenceAcrossRanks:
    """Each rank runs `whole`, the recurrence over the whole row, for some of the channels or heads."""

    whole: Recurrence
    group: dist.ProcessGroup

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (part,), _ = _to_heads(self.group, [x], [])
        if bias is not None:
            bias = _heads_of_rank(self.group, bias)
        return _to_tokens(self.group, self.whole.convolve(part, _heads_of_rank(self.group, weight), bias), x.shape[1])

    def scan(self, inputs: ScanInputs) -> Tensor:
        query, key, *others = inputs.tensors
        others, shared = _to_heads(self.group, others, [query, key])
        return _to_tokens(self.group, self.whole.scan(inputs.with_tensors([*shared, *others])), inputs.value.shape[1])


def _to_heads(
    group: dist.ProcessGroup, by_head: list[Tensor], shared: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """From [this rank's tokens, heads, ...] to [all tokens, this rank's heads, ...], in one exchange.

    The `shared` tensors have fewer heads, each of which serves some neighbouring heads of the others.
    """
    size, heads = group.size(), by_head[0].shape[1]
    each = -(-heads // size)
    # Idle heads fill the last ranks, and a shared head is repeated for as few runs of heads as possible.
    by_head = [_padded(x, 1, each * size) for x in by_head]
    if shared and shared[0].shape[1] % size:
        sharing = heads // shared[0].shape[1]
        runs = torch.arange(0, each * size, math.gcd(each, sharing), device=shared[0].device).clamp_(max=heads - 1)
        shared = [x.index_select(1, runs // sharing) for x in shared]
    parts = [x.unflatten(1, (size, -1)).transpose(0, 1) for x in (*by_head, *shared)]
    outgoing = torch.cat([part.flatten(2) for part in parts], dim=2).flatten(0, 1)
    arrived = _Exchange.apply(outgoing, None, None, group).split([part.shape[2:].numel() for part in parts], dim=1)
    whole = [x.unflatten(1, part.shape[2:]).to(part.dtype) for x, part in zip(arrived, parts, strict=True)]
    return whole[: len(by_head)], whole[len(by_head) :]


def _to_tokens(group: dist.ProcessGroup, x: Tensor, heads: int) -> Tensor:
    """The way back from `_to_heads`."""
    arrived: Tensor = _Exchange.apply(x, None, None, group)
    return arrived.view(group.size(), -1, *arrived.shape[1:]).transpose(0, 1).flatten(1, 2)[:, :heads]


def _heads_of_rank(group: dist.ProcessGroup, weight: Tensor) -> Tensor:
    """This rank's part of a weight whose first axis is the heads."""
    each = -(-len(weight) // group.size())
    return _padded(weight, 0, each * group.size()).narrow(0, each * group.rank(), each)


def _padded(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] == size:
        return x
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, size - x.shape[axis]])


class _Exchange(torch.autograd.Function):
    """Sends each rank its run of rows, and joins what arrives. Without sizes the runs are equal."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sends: list[int] | None, receives: list[int] | None, group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse = receives, sends, group
        arrived = rows.new_empty(len(rows) if receives is None else sum(receives), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receives, sends, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.reverse), None, None, None


class _Join(torch.autograd.Function):
    """Joins the ranks' columns. All ranks then compute the same loss, so each takes back only its own gradient."""

    @staticmethod
    def forward(ctx: Any, columns: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.own = group.rank() * columns.shape[1], columns.shape[1]
        parts = list(columns.new_empty(group.size(), *columns.shape))
        dist.all_gather(parts, columns.contiguous(), group)
        return torch.cat(parts, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.narrow(1, *ctx.own), None
