"""How the arguments of a call are split over ranks and the results joined. These are pure functions."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from rl_controller.batch import Batch


class Dispatch(Enum):
    """What each rank receives. Unless said otherwise, the call returns a list with one result per rank."""

    ONE_TO_ALL = auto()
    """The same arguments."""
    ALL_TO_ALL = auto()
    """Its own item of each argument if all are lists with one item per rank, and else the same arguments."""
    DP_COMPUTE = auto()
    """Its own item of each argument, all of which must have one item per rank."""
    DP_COMPUTE_PROTO = auto()
    """Its share of the rows of each batch, and the other arguments whole. The call returns one joined batch."""
    DP_COMPUTE_METRIC = auto()
    """The same as for DP_COMPUTE_PROTO."""


class Execute(Enum):
    """Which ranks run a call."""

    ALL = auto()
    RANK_ZERO = auto()
    """Rank 0 alone, with the arguments whole. The call returns its result."""


class Call(NamedTuple):
    """The arguments of a method call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def map(self, change: Callable[[Any], Any]) -> "Call":
        return Call(tuple(map(change, self.args)), {name: change(value) for name, value in self.kwargs.items()})


class Split(NamedTuple):
    """The call for each rank from 0 up, and the function that makes one result of theirs."""

    calls: list[Call]
    join: Callable[[list[Any]], Any] = list


def split_call(mode: Dispatch, call: Call, world_size: int) -> Split:
    """Divide `call` among `world_size` ranks."""
    if mode in (Dispatch.DP_COMPUTE_PROTO, Dispatch.DP_COMPUTE_METRIC):
        shares = _shares(call, world_size)
        calls = [call.map(partial(_take_rows, rows)) for rows in shares]
        return Split(calls, partial(_join_batches, shares) if mode is Dispatch.DP_COMPUTE_PROTO else list)
    if mode is not Dispatch.ONE_TO_ALL:
        kinds = (list, tuple) if mode is Dispatch.DP_COMPUTE else list
        if all(isinstance(value, kinds) and len(value) == world_size for value in call.values()):
            return Split([call.map(itemgetter(rank)) for rank in range(world_size)])
        if mode is Dispatch.DP_COMPUTE:
            raise ValueError(f"DP_COMPUTE needs every argument to be a list of {world_size} items, one per rank")
    return Split([call] * world_size)


def share_rows(groups: list[list[int]], world_size: int) -> list[list[int]]:
    """The rows of each rank. None gets more than an even share, rounded up; a group is divided only to keep to that."""
    capacity = -(-sum(map(len, groups)) // world_size)
    shares: list[list[int]] = [[] for _ in range(world_size)]
    divided = []
    # Large groups go first and divided ones last, so that neither loses its room to rows that could go anywhere.
    for group in sorted(groups, key=len, reverse=True):
        emptiest = min(shares, key=len)
        if len(emptiest) + len(group) <= capacity:
            emptiest += group
        else:
            divided += group
    while divided:
        emptiest = min(shares, key=len)
        room = capacity - len(emptiest)
        emptiest += divided[:room]
        del divided[:room]
    return [sorted(share) for share in shares]


def _shares(call: Call, world_size: int) -> list[list[int]]:
    batches = [value for value in call.values() if isinstance(value, Batch)]
    if not batches:
        raise TypeError("a data-parallel call needs a Batch among its arguments")
    sizes = [len(batch) for batch in batches]
    if len(set(sizes)) > 1:
        raise ValueError(f"the batches of a data-parallel call must have the same number of rows, not {sizes}")
    for batch in batches:
        if "group_id" in batch:
            return share_rows(batch.groups(), world_size)
    return [rows.tolist() for rows in torch.arange(sizes[0]).tensor_split(world_size)]


def _take_rows(rows: list[int], value: Any) -> Any:
    return value[rows] if isinstance(value, Batch) else value


def _join_batches(shares: list[list[int]], results: list[Any]) -> Batch | None:
    if all(result is None for result in results):
        return None
    for rank, result in enumerate(results):
        if not isinstance(result, Batch):
            raise TypeError(
                f"DP_COMPUTE_PROTO joins batches, but rank {rank} returned {type(result).__name__}; "
                "use DP_COMPUTE_METRIC for other results"
            )
    joined = Batch.concat(results)
    order = [row for rows in shares for row in rows]
    row_for_row = list(map(len, results)) == list(map(len, shares))
    return joined[torch.tensor(order).argsort()] if row_for_row and order != sorted(order) else joined
