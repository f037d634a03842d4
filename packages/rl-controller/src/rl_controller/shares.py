"""Which rows of a batch each data-parallel rank gets."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapreplace
from itertools import accumulate
from typing import Any

from torch import Tensor

from rl_controller.batch import Batch
from rl_controller.columns import even_parts, grouped

_TOKENS = "prompt_ids", "response_ids"
_TOLERANCE = 1.05
"""Groups stay whole unless dividing them makes the busiest rank faster by this factor."""


@dataclass(frozen=True)
class Outline:
    """What it takes to share out a batch, without its data."""

    size: int
    columns: dict[str, list[Any]]
    """Those that the batch has of: each row's `group_id`, and the lengths of its `prompt_ids` and `response_ids`.

    `whole_groups` is among them if the batch's `meta_info` asks that no group be divided.
    """

    @classmethod
    def of(cls, batch: Batch) -> "Outline":
        ragged = [name for name, column in batch.batch.items() if isinstance(column, Tensor) and column.is_nested]
        columns: dict[str, list[Any]] = {name: batch.lengths(name) for name in _TOKENS if name in ragged}
        if "group_id" in batch:
            ids = batch["group_id"]
            columns["group_id"] = ids.tolist() if isinstance(ids, Tensor) else list(ids)
            if batch.meta_info.get("whole_groups"):
                columns["whole_groups"] = [True] * len(batch)
        return cls(len(batch), columns)


def share_out(outlines: Sequence[Outline], ranks: int) -> list[list[int]]:
    """The rows of each rank, for batches that are to be divided alike."""
    sizes = [outline.size for outline in outlines]
    if len(set(sizes)) > 1:
        raise ValueError(f"the batches of a data-parallel call must have the same number of rows, not {sizes}")
    columns = {name: values for outline in reversed(outlines) for name, values in outline.columns.items()}
    has_tokens = all(name in columns for name in _TOKENS)
    if ranks == 1 or not (has_tokens or "group_id" in columns):
        return even_parts(sizes[0], ranks)
    groups = grouped(columns.get("group_id", range(sizes[0])))
    divide = "whole_groups" not in columns
    if has_tokens:
        return share_tokens(groups, columns["prompt_ids"], columns["response_ids"], ranks, divide)
    return share_rows(groups, ranks, divide)


def share_rows(groups: list[list[int]], ranks: int, divide: bool = True) -> list[list[int]]:
    """The rows of each rank. None gets more than an even share, rounded up; a group is divided only to keep to that.

    Without `divide`, groups stay whole instead.
    """
    capacity = -(-sum(map(len, groups)) // ranks)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    divided, emptiest = deque[int](), [(0, rank) for rank in range(ranks)]

    def give_to_emptiest(rows: list[int]) -> None:
        size, rank = emptiest[0]
        shares[rank] += rows
        heapreplace(emptiest, (size + len(rows), rank))

    # Large groups go first and divided ones last, so that neither loses its room to rows that could go anywhere.
    for group in sorted(groups, key=len, reverse=True):
        if not divide or emptiest[0][0] + len(group) <= capacity:
            give_to_emptiest(group)
        else:
            divided += group
    while divided:
        give_to_emptiest([divided.popleft() for _ in range(min(capacity - emptiest[0][0], len(divided)))])
    return [sorted(share) for share in shares]


def share_tokens(
    groups: list[list[int]], prompts: list[int], responses: list[int], ranks: int, divide: bool = True
) -> list[list[int]]:
    """The rows of each rank, balanced by tokens. A group's prompt counts once on every rank that gets part of it."""
    prompt = [max(prompts[row] for row in rows) for rows in groups]
    cost = [max(length, 1) for length in responses]
    totals = [prompt[group] + sum(cost[row] for row in rows) for group, rows in enumerate(groups)]
    held: list[dict[int, list[int]]] = [{} for _ in range(ranks)]
    loads = [0] * ranks

    def shares() -> list[list[int]]:
        return [sorted(row for rows in pieces.values() for row in rows) for pieces in held]

    def move(group: int, source: int, target: int) -> tuple[int, int, list[int]]:
        """The loads of both ranks after evening them out with rows of `group`, and those rows."""
        rows, moved = held[source][group], list[int]()
        high, low = loads[source], loads[target] + (0 if group in held[target] else prompt[group])
        for row in rows:
            freed = cost[row] + (prompt[group] if len(moved) + 1 == len(rows) else 0)
            if low + cost[row] < high:
                high, low = high - freed, low + cost[row]
                moved.append(row)
        return high, low, moved

    emptiest = [(0, rank) for rank in range(ranks)]
    for group in sorted(range(len(groups)), key=totals.__getitem__, reverse=True):
        rank = emptiest[0][1]
        held[rank][group] = sorted(groups[group], key=cost.__getitem__, reverse=True)
        loads[rank] += totals[group]
        heapreplace(emptiest, (loads[rank], rank))
    whole, whole_peak = shares(), max(loads)
    # Consecutive rows travel without being gathered first, so groups go in their order where that is as even.
    in_order: list[list[int]] = [[] for _ in range(ranks)]
    spent, total = [0] * ranks, sum(totals)
    for rows, tokens, end in zip(groups, totals, accumulate(totals), strict=True):
        rank = (2 * end - tokens) * ranks // (2 * total)
        in_order[rank] += rows
        spent[rank] += tokens
    if max(spent) <= whole_peak:
        whole = [sorted(rows) for rows in in_order]
    if not divide:
        return whole

    # Each round lowers a busiest rank and raises no other to its old load, so this ends.
    while max(loads) * ranks > _TOLERANCE * sum(loads):
        source, target = loads.index(max(loads)), loads.index(min(loads))
        moves = {group: found for group in held[source] if (found := move(group, source, target))[2]}
        if not moves:
            break
        group = min(moves, key=lambda group: max(moves[group][:2]))
        loads[source], loads[target], moved = moves[group]
        held[target][group] = held[target].get(group, []) + moved
        if kept := [row for row in held[source].pop(group) if row not in moved]:
            held[source][group] = kept
    return shares() if max(loads) * _TOLERANCE < whole_peak else whole
