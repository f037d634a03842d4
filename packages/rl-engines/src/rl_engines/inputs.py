"""Lays a micro-batch out as model inputs, and finds each response token's place in the output."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rl_controller.media import position_ids
from rl_engines.attention import Branch, TreeAttention
from rl_engines.micro_batches import Sequence, as_tree
from rl_engines.transfer import send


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

    def to(self, place: torch.device) -> Self:
        keywords = {name: send(x, place) if isinstance(x, Tensor) else x for name, x in self.keywords.items()}
        ids, sources, labels, slots = (send(x, place) for x in (self.ids, self.sources, self.labels, self.slots))
        return replace(self, ids=ids, keywords=keywords, sources=sources, labels=labels, slots=slots)

    def select(self, hidden: Tensor) -> Tensor:
        """From one row for each of `ids` to one for each label."""
        return hidden.index_select(0, self.sources)

    def spread(self, scores: Tensor) -> Tensor:
        """From one column for each label to one for each response token."""
        return F.pad(scores, (1, 0)).index_select(1, self.slots)


def packed(sequences: list[Sequence], multiple: int = 1, at_least: int = 0) -> Inputs:
    """One row on the host, in which what sequences have in common comes once.

    It is padded only to `at_least` tokens and to a multiple of `multiple`.
    """
    ids, shifts, branches, places, shown = [], [], [], {}, []
    path, count = np.arange(0), 0
    for sequence, shared in as_tree(sequences):
        if not shared and sequence.media:
            shown.append((count, sequence.media))
        ids.append(sequence.ids[shared : sequence.length])
        # The prompt is a branch of its own, so that the first response is attended in one block with the others.
        for start, end in itertools.pairwise((shared, max(shared, sequence.prompt_length), sequence.length)):
            own = range(count, count := count + end - start)
            branches.append(Branch(path[:start], own))
            shifts.append(sequence.media.shift if sequence.media else 0)
            path = np.concatenate([path[:start], np.arange(own.start, own.stop)])
        places[sequence] = torch.from_numpy(path)
    spare = -(-max(count, at_least) // multiple) * multiple - count
    tree = TreeAttention([*branches, Branch(path[:0], range(count, count + spare))])
    positions = tree.depths[:count] + np.repeat(shifts, [len(branch.own) for branch in branches])
    keywords = {"position_ids": position_ids(np.pad(positions, (0, spare)), shown), "attention": tree}
    row = np.pad(np.concatenate(ids, dtype=np.int64), (0, spare))
    return _with_labels(row[None], keywords | ({"shown": shown} if shown else {}), sequences, places)


def padded(sequences: list[Sequence]) -> Inputs:
    """One row for each sequence, on the host. The padding is on the right, where a causal model needs no mask."""
    distinct = list(dict.fromkeys(sequences))
    width = max(sequence.length for sequence in distinct)
    ids, places = np.zeros((len(distinct), width), np.int64), {}
    for row, sequence in enumerate(distinct):
        ids[row, : sequence.length] = sequence.ids[: sequence.length]
        places[sequence] = torch.arange(row * width, row * width + sequence.length)
    return _with_labels(ids, {}, sequences, places)


def _with_labels(
    ids: NDArray[np.int64], keywords: dict[str, Any], sequences: list[Sequence], places: dict[Sequence, Tensor]
) -> Inputs:
    sources = np.concatenate([places[s].numpy()[s.prompt_length - 1 :][: len(s.mask)] for s in sequences])
    labels = np.concatenate([s.ids[s.prompt_length :] for s in sequences], dtype=np.int64)
    scored = np.concatenate([s.scored for s in sequences])
    # Rows that predict the same label from the same place are scored once.
    pairs, pair_of_token = np.unique((sources << 32 | labels)[scored], return_inverse=True)
    slots = np.zeros(len(scored), np.int64)
    slots[scored] = pair_of_token + 1
    row, starts, wanted, moved = map(torch.from_numpy, (ids, pairs >> 32, pairs & 0xFFFFFFFF, slots))
    return Inputs(row, keywords, starts, wanted, moved, places)
