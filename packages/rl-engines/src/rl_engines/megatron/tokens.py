"""Lays a micro-batch out for Megatron, and takes this rank's part of it."""

import itertools
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rl_controller.models.fast_path import CAUSAL, Variant, causal_attention
from rl_engines import inputs
from rl_engines.inputs import Inputs
from rl_engines.kernels import Kernels
from rl_engines.micro_batches import Sequence, cut_packed, cut_padded, packed_tokens
from rl_engines.sequence import attend_across_ranks, sliced


@dataclass(frozen=True)
class Pass:
    inputs: Inputs
    """In the order of Megatron's hidden states, [length, rows], flattened."""
    rows: int = 1
    bounds: list[int] | None = None
    """Where the sequences of a packed row start and end, over all context ranks, if they share no prompt."""

    def grid(self, values: Tensor) -> Tensor:
        return values.view(-1, self.rows)


@dataclass(frozen=True, kw_only=True)
class TokenLayout:
    packed: bool
    ring: bool
    """Whether the attention is Transformer Engine's, which shares no prompt and passes keys round the context ranks."""
    tensor: int
    context: dist.ProcessGroup
    place: torch.device
    kernels: Kernels

    def cut(self, sequences: list[Sequence], budget: int, enough: int) -> list[list[int]]:
        if not self.packed:
            return cut_padded(sequences, budget)
        if self.ring:
            sequences = [replace(s, tree=row) for row, s in enumerate(sequences)]
        return cut_packed(sequences, budget, enough)

    def tokens(self, sequences: list[Sequence]) -> int:
        """The size of a pass over all context ranks."""
        lengths = [sequence.length for sequence in set(sequences)]
        if not self.packed:
            return len(lengths) * max(lengths)
        return sum(lengths) if self.ring else packed_tokens(sequences)

    def lay_out(self, sequences: list[Sequence]) -> Pass:
        size = self.context.size()
        if self.packed and not self.ring:
            whole = Pass(self.kernels.packed(sequences, self.tensor * size))
        else:
            whole = self._unshared(sequences)
        own = whole.inputs if size == 1 else sliced(whole.inputs, self.context, attend_across_ranks, positions=True)
        return replace(whole, inputs=own.to(self.place))

    def _unshared(self, sequences: list[Sequence]) -> Pass:
        """Each context rank's tokens follow the previous rank's. Padding comes last in its sequence, unmasked."""
        size, grid = self.context.size(), inputs.padded(sequences)
        # In a ring each rank holds an early and a late run of every sequence, which evens out causal attention.
        runs = 2 * size if self.ring and size > 1 else size
        lengths = [s.length + -s.length % (runs * self.tensor) for s in dict.fromkeys(sequences)]
        (rows, width), wide = grid.ids.shape, max(lengths)
        places = torch.arange(rows * wide).view(rows, wide)
        parts = [row[:length] for row, length in zip(places, lengths, strict=True)] if self.packed else [places.T]
        chunks = [part.chunk(runs) for part in parts]
        held = [(rank, -1 - rank) if runs > size else (rank,) for rank in range(size)]
        order = torch.cat([chunk[run].flatten() for own in held for chunk in chunks for run in own])

        moved = torch.empty(rows * wide, dtype=torch.long).index_copy_(0, order, torch.arange(len(order)))
        moved = moved[places[:, :width].flatten()]
        sources, ranking = moved[grid.sources].sort(stable=True)
        slots = F.pad(ranking.argsort() + 1, (1, 0))[grid.slots]
        ids = F.pad(grid.ids, (0, wide - width)).flatten()[order]
        keywords, labels = {"position_ids": (order % wide)[None], "attention": _causal}, grid.labels[ranking]
        whole = Inputs(ids[None], keywords, sources, labels, slots, {s: moved[at] for s, at in grid.places.items()})
        return Pass(whole, bounds=[0, *itertools.accumulate(lengths)]) if self.packed else Pass(whole, rows)


def _causal(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, variant: Variant = CAUSAL
) -> Tensor:
    return causal_attention(query, key, value, scale, variant)
