"""Tensor columns: dense ones with an entry per row, and ragged ones stored as jagged nested tensors.

Ragged columns are always handled as values and offsets. The operators of nested tensors are slow, and few of them
accept an empty selection or work along the row axis.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

# torch.nested.nested_tensor_from_jagged builds the same view, but logs an unrelated warning about tracing.
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets


def pack(values: Tensor, offsets: Tensor) -> Tensor:
    """The ragged column whose row i is `values[offsets[i]:offsets[i + 1]]`."""
    column: Tensor = nested_view_from_values_offsets(values, offsets.to(values.device))
    return column


def offsets_of(column: Any) -> Tensor:
    offsets: Tensor = column.offsets()
    return offsets


def _offsets_from(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def join_rows(name: str, rows: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    """The values of all rows end to end. A row is a list, an array or a tensor."""
    try:
        if all(isinstance(row, list | tuple) for row in rows):
            return torch.tensor(list(chain.from_iterable(rows)), dtype=dtype)
        # An empty row has no say in the type or the trailing shape.
        filled = [row for row in rows if len(row)] or rows
        return torch.cat([torch.as_tensor(row, dtype=dtype) for row in filled])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the rows of column {name!r} do not form one tensor: {error}") from error


def ragged(name: str, rows: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    return pack(join_rows(name, rows, dtype), torch.tensor([0, *accumulate(map(len, rows))]))


def as_column(name: str, value: Any) -> Tensor:
    """A tensor as it is, a list of sequences as a ragged column, and an array or a list of numbers as a dense one."""
    if isinstance(value, list | tuple) and all(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in value
    ):
        return ragged(name, value)
    try:
        column = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"column {name!r} is not numeric; Python objects belong in non_tensors") from error
    if column.ndim == 0:
        raise ValueError(f"column {name!r} is a single number, not one value per row")
    return ragged(name, column.unbind()) if column.is_nested and not _is_packed(column) else column


def _is_packed(column: Any) -> bool:
    if column.layout != torch.jagged or column.lengths() is not None:
        return False
    return bool(column.offsets()[0] == 0 and column.offsets()[-1] == len(column.values()))


def take(columns: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """A copy of the given rows of every column."""
    taken = {}
    # Per-token columns usually share their offsets, and finding the positions costs more than copying the values.
    plans: dict[int, tuple[Tensor, Tensor]] = {}
    for name, column in columns.items():
        index = rows.to(column.device)
        if column.is_nested:
            offsets = offsets_of(column)
            if id(offsets) not in plans:
                plans[id(offsets)] = _positions(offsets, index)
            positions, new_offsets = plans[id(offsets)]
            taken[name] = pack(column.values().index_select(0, positions), new_offsets)
        else:
            taken[name] = column.index_select(0, index)
    return taken


def narrow(columns: Mapping[str, Tensor], start: int, count: int) -> dict[str, Tensor]:
    """A view of consecutive rows of every column."""
    views = {}
    for name, column in columns.items():
        if column.is_nested:
            offsets = offsets_of(column)[start : start + count + 1]
            views[name] = pack(column.values()[offsets[0] : offsets[-1]], offsets - offsets[0])
        else:
            views[name] = column[start : start + count]
    return views


def _positions(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where the values of `rows` lie, and the offsets of those rows once gathered."""
    lengths = offsets.diff()[rows]
    new_offsets = _offsets_from(lengths)
    shifts = (offsets[rows] - new_offsets[:-1]).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device)), new_offsets


def concat(name: str, parts: Sequence[Tensor]) -> Tensor:
    if not any(part.is_nested for part in parts):
        return join_rows(name, parts)
    if not all(part.is_nested for part in parts):
        raise ValueError(f"column {name!r} is ragged in some batches and dense in others")
    lengths = torch.cat([offsets_of(part).diff() for part in parts])
    return pack(join_rows(name, [part.values() for part in parts]), _offsets_from(lengths))


def move(column: Tensor, device: torch.device | str | int) -> Tensor:
    return pack(column.values().to(device), offsets_of(column)) if column.is_nested else column.to(device)


def equal(left: Tensor, right: Tensor) -> bool:
    """Whether two columns hold the same rows, with NaN equal to NaN."""
    if left.is_nested and right.is_nested:
        return equal(offsets_of(left), offsets_of(right)) and equal(left.values(), right.values())
    if left.is_nested or right.is_nested or left.shape != right.shape:
        return False
    return bool(((left == right) | (left.isnan() & right.isnan())).all())


def to_state(column: Tensor, compact: bool) -> tuple[Tensor, Tensor | None]:
    """A column as plain values and offsets. `compact` is for a pickler that writes the whole storage behind a view."""

    def plain(tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor.clone() if compact and tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

    return (plain(column.values()), plain(offsets_of(column))) if column.is_nested else (plain(column), None)
