"""Lays a micro-batch out as model inputs, and finds each response token's place in the output."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_controller.media import media_of, position_ids, shift_of
from rl_engines.attention import Branch, TreeAttention
from rl_engines.micro_batches import Sequence, as_tree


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


def packed(sequences: list[Sequence], place: torch.device, multiple: int = 1) -> Inputs:
    """One row, in which what sequences have in common comes once. It is padded only to a multiple of `multiple`."""
    ids: list[int] = []
    positions: list[int] = []
    branches, places, shown = [], {}, []

    def append(stem: Tensor, tokens: tuple[int, ...], shift: int) -> Tensor:
        """Gives the places of the stem and of the tokens, which continue it."""
        branches.append(Branch(stem, own := range(len(ids), len(ids) + len(tokens))))
        ids.extend(tokens)
        positions.extend(range(len(stem) + shift, len(stem) + shift + len(tokens)))
        return torch.cat([stem, torch.arange(own.start, own.stop)])

    path = torch.arange(0)
    for sequence, shared in as_tree(sequences):
        prompt = sequence.prompt
        if not shared and (media := media_of(prompt)):
            shown.append((len(ids), media))
        # The prompt is a branch of its own, so that the first response is attended in one block with the others.
        path = append(path[:shared], prompt[shared:], shift_of(prompt))
        path = places[sequence] = append(path, sequence.inputs[len(path) :], shift_of(prompt))
    append(path[:0], (0,) * (-len(ids) % multiple), 0)

    keywords = {
        "position_ids": position_ids(positions, shown).to(place),
        "attention": TreeAttention(branches, place),
        **({"shown": shown} if shown else {}),
    }
    return _with_labels(torch.tensor([ids], device=place), keywords, sequences, places)


def padded(sequences: list[Sequence], place: torch.device) -> Inputs:
    """One row for each sequence. The padding is on the right, where a causal model needs no mask for it."""
    distinct = list(dict.fromkeys(sequences))
    width = max(sequence.length for sequence in distinct)
    ids = [[*s.inputs, *[0] * (width - s.length)] for s in distinct]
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
