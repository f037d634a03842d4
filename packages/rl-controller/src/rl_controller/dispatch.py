"""How the arguments of a call are split over ranks and the results joined."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from rl_controller.batch import Batch
from rl_controller.remote import Remote, RemoteBatch
from rl_controller.shares import Outline, share_out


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
    DP_COMPUTE_PROTO_WITH_FUNC = auto()
    """DP_COMPUTE_PROTO under the name that verl gives it when the first argument is a function."""
    RANK_ZERO = auto()
    """The same as `Execute.RANK_ZERO`."""


class Execute(Enum):
    """Which ranks run a call."""

    ALL = auto()
    RANK_ZERO = auto()
    """Rank 0 alone, with the arguments whole. The call returns its result."""


@dataclass(frozen=True)
class MeshDispatch:
    """Data-parallel dispatch in which the ranks that registered the same `dp_rank` for this mesh get the same share."""

    name: str


@dataclass(frozen=True)
class CustomDispatch:
    """`dispatch_fn(group, *args, **kwargs)` gives `(args, kwargs)` of per-rank lists; `collect_fn(group, outputs)`."""

    dispatch_fn: Callable[..., tuple[Sequence[Any], Mapping[str, Any]]]
    collect_fn: Callable[[Any, Any], Any]


def make_nd_compute_dataproto_dispatch_fn(mesh_name: str) -> MeshDispatch:
    """The dispatch mode for the mesh that workers describe with `_register_dispatch_collect_info`."""
    return MeshDispatch(mesh_name)


def register_dispatch_mode(
    dispatch_mode_name: str, dispatch_fn: Callable[..., Any], collect_fn: Callable[[Any, Any], Any]
) -> None:
    """Add a mode of your own as `Dispatch.<NAME>`, in capitals."""
    name = dispatch_mode_name.upper()
    if hasattr(Dispatch, name):
        raise ValueError(f"Dispatch.{name} exists already")
    setattr(Dispatch, name, CustomDispatch(dispatch_fn, collect_fn))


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


def split_call(mode: Dispatch, call: Call, world_size: int, *, copy: bool = True) -> Split:
    """Divide `call` among `world_size` ranks.

    `copy=False` is for ranks in other processes, where sending makes the copy: shares may be views of the caller's
    batch, and the joined batch a view of a rank's result.
    """
    if mode in (Dispatch.DP_COMPUTE_PROTO, Dispatch.DP_COMPUTE_PROTO_WITH_FUNC, Dispatch.DP_COMPUTE_METRIC):
        shares, calls = _split_batches(call, world_size, copy)
        return Split(calls, list if mode is Dispatch.DP_COMPUTE_METRIC else partial(_join_proto, shares, copy))
    if mode is not Dispatch.ONE_TO_ALL and call.values():
        kinds = (list, tuple) if mode is Dispatch.DP_COMPUTE else (list,)
        if all(_length(value, kinds) == world_size for value in call.values()):
            return Split([call.map(itemgetter(rank)) for rank in range(world_size)])
        if mode is Dispatch.DP_COMPUTE:
            raise ValueError(f"DP_COMPUTE needs every argument to be a list of {world_size} items, one per rank")
    return Split([call] * world_size)


def split_over_mesh(name: str, places: Sequence[tuple[int, bool] | None], call: Call, *, copy: bool = True) -> Split:
    """Divide `call` among ranks, given the `(dp_rank, is_collect)` that each has registered."""
    if None in places:
        raise ValueError(f"rank {places.index(None)} has not called _register_dispatch_collect_info({name!r}, ...)")
    dp_ranks = [place[0] for place in places if place]
    order = sorted(set(dp_ranks))
    collectors: dict[int, list[int]] = {dp_rank: [] for dp_rank in order}
    for rank, dp_rank in enumerate(dp_ranks):
        if places[rank] == (dp_rank, True):
            collectors[dp_rank].append(rank)
    for dp_rank, ranks in collectors.items():
        if len(ranks) != 1:
            raise ValueError(f"in mesh {name!r}, dp_rank {dp_rank} has {len(ranks)} ranks with is_collect=True, not 1")
    shares, calls = _split_batches(call, len(order), copy)
    call_of = dict(zip(order, calls, strict=True))

    def join(results: list[Any]) -> Any:
        kept = [results[rank] for (rank,) in collectors.values()]
        return _join_batches(shares, copy, kept) if all(map(_is_batch, kept)) else kept

    return Split([call_of[dp_rank] for dp_rank in dp_ranks], join)


def split_custom(mode: CustomDispatch, execute: Execute, group: Any, call: Call) -> Split:
    args, kwargs = mode.dispatch_fn(group, *call.args, **call.kwargs)
    call = Call(tuple(args), dict(kwargs))
    if execute is Execute.RANK_ZERO:
        return Split([call], lambda results: mode.collect_fn(group, results[0]))
    per_rank = all(_length(value, (list, tuple)) == group.world_size for value in call.values())
    calls = split_call(Dispatch.DP_COMPUTE if per_rank else Dispatch.ONE_TO_ALL, call, group.world_size).calls
    return Split(calls, partial(mode.collect_fn, group))


def _length(value: Any, kinds: tuple[type[Sequence[Any]], ...]) -> int | None:
    if isinstance(value, Remote):
        return value.length if value.kind in kinds else None
    return len(value) if isinstance(value, kinds) else None


def _is_batch(value: Any) -> bool:
    return isinstance(value, Batch | RemoteBatch)


def _split_batches(call: Call, ranks: int, copy: bool) -> tuple[list[list[int]], list[Call]]:
    batches = list(filter(_is_batch, call.values()))
    if not batches:
        raise TypeError("a data-parallel call needs a Batch among its arguments")
    shares = share_out([Outline.of(batch) if isinstance(batch, Batch) else batch.outline for batch in batches], ranks)
    divided = call.map(partial(_divided, shares, copy))
    return shares, [divided.map(itemgetter(rank)) for rank in range(ranks)]


def _divided(shares: list[list[int]], copy: bool, value: Any) -> list[Any]:
    """What each rank gets of an argument."""
    if isinstance(value, Batch) and not copy:
        # One copy in the ranks' order, if they aren't in it already, is much quicker than one for each rank.
        ordered, ends = value._view([row for rows in shares for row in rows]), accumulate(map(len, shares), initial=0)
        return [ordered._view(list(range(start, end))) for start, end in pairwise(ends)]
    return [value[rows] if _is_batch(value) else value for rows in shares]


def _join_proto(shares: list[list[int]], copy: bool, results: list[Any]) -> Any:
    if all(result is None for result in results):
        return None
    for rank, result in enumerate(results):
        if not _is_batch(result):
            kind = result.kind if isinstance(result, Remote) else type(result)
            raise TypeError(
                f"DP_COMPUTE_PROTO joins batches, but rank {rank} returned {kind.__name__}; "
                "use DP_COMPUTE_METRIC for other results"
            )
    return _join_batches(shares, copy, results)


def _join_batches(shares: list[list[int]], copy: bool, results: list[Any]) -> Any:
    if len(results) == 1 and not copy:
        return results[0]
    order = [row for rows in shares for row in rows]
    row_for_row = list(map(len, results)) == list(map(len, shares))
    rows = sorted(range(len(order)), key=order.__getitem__) if row_for_row and order != sorted(order) else None
    return type(results[0])._join(results, rows)
