"""Lays a micro-batch out as model inputs, and finds each response token's place in the output."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_controller.media import media_of, position_ids, shift_of
from rl_engines.attention import Branch, SharedPromptAttention
from rl_engines.micro_batches import Sequence, Stem


@dataclass(frozen=True)
class Inputs:
    ids: Tensor
    keywords: dict[str, Any]
    sources: Tensor
    """For each token to score, the place in the flattened `ids` that predicts it, in ascending order."""
    labels: Tensor
    slots: Tensor
    """For each response token of the batch, 1 + its place in `labels`, or 0 if it isn't scored."""
    places: dict[Sequence, Tensor]
    """Where the tokens that the model reads of each sequence are in the whole pass's flattened ids. On the CPU."""

    def select(self, hidden: Tensor) -> Tensor:
        """From one row for each of `ids` to one for each label."""
        return hidden.index_select(0, self.sources)

    def spread(self, scores: Tensor) -> Tensor:
        """From one column for each label to one for each response token."""
        return F.pad(scores, (1, 0)).index_select(1, self.slots)


def packed(sequences: list[Sequence], place: torch.device, dtype: torch.dtype, multiple: int = 1) -> Inputs:
    """One row: each prompt once, followed by its responses. It is padded only to a multiple of `multiple`."""
    groups: dict[Stem, list[Sequence]] = defaultdict(list)
    for sequence in dict.fromkeys(sequences):
        groups[sequence.stem].append(sequence)

    ids: list[int] = []
    positions: list[int] = []
    branches, places, shown = [], {}, []

    def append(tokens: tuple[int, ...], position: int) -> range:
        ids.extend(tokens)
        positions.extend(range(position, position + len(tokens)))
        return range(len(ids) - len(tokens), len(ids))

    for (prompt, _), members in groups.items():
        stem = append(prompt, shift := shift_of(prompt))
        if media := media_of(prompt):
            shown.append((stem.start, media))
        branches.append(Branch(range(0), stem))
        for sequence in members:
            own = append(sequence.response_inputs, len(prompt) + shift)
            branches.append(Branch(stem, own))
            places[sequence] = torch.cat([torch.arange(run.start, run.stop) for run in (stem, own)])
    branches.append(Branch(range(0), append((0,) * (-len(ids) % multiple), 0)))

    keywords = {
        "position_ids": position_ids(positions, shown).to(place),
        "attention": SharedPromptAttention(branches, place, dtype),
        **({"shown": shown} if shown else {}),
    }
    return _with_labels(torch.tensor([ids], device=place), keywords, sequences, places)


def padded(sequences: list[Sequence], place: torch.device) -> Inputs:
    """One row for each sequence. The padding is on the right, where a causal model needs no mask for it."""
    distinct = list(dict.fromkeys(sequences))
    width = max(sequence.length for sequence in distinct)
    ids = [[*s.prompt, *s.response_inputs, *[0] * (width - s.length)] for s in distinct]
    places = {s: torch.arange(row * width, row * width + s.length) for row, s in enumerate(distinct)}
    return _with_labels(torch.tensor(ids, device=place), {}, sequences, places)


def _with_labels(
    ids: Tensor, keywords: dict[str, Any], sequences: list[Sequence], places: dict[Sequence, Tensor]
) -> Inputs:
    sources = {sequence: own[len(sequence.prompt) - 1 :].tolist() for sequence, own in places.items()}
    wanted: dict[tuple[int, int], int] = {}
    slots = [
        wanted.setdefault((source, label), len(wanted) + 1) if scored else 0
        for sequence in sequences
        for source, label, scored in zip(sources[sequence], sequence.response, sequence.scored, strict=False)
    ]
    pairs = torch.tensor(list(wanted), dtype=torch.long).view(-1, 2)
    order = pairs[:, 0].argsort(stable=True)
    moved = F.pad(order.argsort() + 1, (1, 0))[torch.tensor(slots, dtype=torch.long)]
    starts, labels, moved = (x.to(ids.device) for x in (pairs[order, 0], pairs[order, 1], moved))
    return Inputs(ids, keywords, starts, labels, moved, places)
