"""Columns: dense tensors with an entry per row, ragged ones stored as jagged nested tensors, and Python objects.

Ragged columns are always handled as values and offsets. The operators of nested tensors are slow, and few of them
accept an empty selection or work along the row axis. Even making one, or asking for its values or for `is_nested`, runs
hundreds of lines of Python, which the first functions here avoid.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

# torch.nested.nested_tensor_from_jagged builds the same view, but logs an unrelated warning about tracing.
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets

_HUGE_PAGE_BYTES = 2**22
_RUN_BYTES = 2**15
"""From this size on, copying a run of rows as one slice is faster than indexing its values."""


def pack(values: Tensor, offsets: Tensor) -> Tensor:
    """The ragged column whose row i is `values[offsets[i]:offsets[i + 1]]`."""
    offsets = offsets.to(values.device)
    if not values.requires_grad:
        return NestedTensor(values.detach(), offsets)
    column: Tensor = nested_view_from_values_offsets(values, offsets)
    return column


def is_ragged(column: Any) -> bool:
    return isinstance(column, NestedTensor)


def values_of(column: Any) -> Tensor:
    """All rows of a ragged column, end to end."""
    # A column that a gradient passes through needs torch's own view.
    values: Tensor = column.values() if column.requires_grad else column._values.detach()
    return values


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
        if all(isinstance(row, np.ndarray) and row.dtype == getattr(filled[0], "dtype", None) for row in filled):
            return torch.as_tensor(np.concatenate(filled), dtype=dtype)
        return _cat([torch.as_tensor(row, dtype=dtype) for row in filled])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"the rows of column {name!r} do not form one tensor: {error}") from error


def _cat(parts: list[Tensor]) -> Tensor:
    """`torch.cat`. A large result comes from numpy, whose huge pages make it several times faster to fill."""
    kind = parts[0].dtype, parts[0].shape[1:]
    alike = (p.is_cpu and not p.requires_grad and not p.is_nested and (p.dtype, p.shape[1:]) == kind for p in parts)
    if not all(alike) or sum(part.nbytes for part in parts) < _HUGE_PAGE_BYTES:
        return torch.cat(parts)
    joined = np.concatenate([bytes_of(part) for part in parts])
    return torch.from_numpy(joined).view(kind[0]).view(-1, *kind[1]).detach()


def bytes_of(tensor: Tensor) -> np.ndarray:
    """The values of a tensor on the CPU, copied only if they are not contiguous. numpy lacks types such as bfloat16."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy()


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
    return bool(column.offsets()[0] == 0 and column.offsets()[-1] == len(values_of(column)))


def _take(columns: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    taken = {}
    # Per-token columns usually share their offsets, and finding the positions costs more than copying the values.
    plans: dict[int, tuple[Tensor, Tensor]] = {}
    for name, column in columns.items():
        index = rows.to(offsets_of(column).device if is_ragged(column) else column.device)
        if is_ragged(column):
            offsets = offsets_of(column)
            if id(offsets) not in plans:
                plans[id(offsets)] = _positions(offsets, index)
            positions, new_offsets = plans[id(offsets)]
            taken[name] = pack(values_of(column).index_select(0, positions), new_offsets)
        else:
            taken[name] = column.index_select(0, index)
    return taken


def gather(parts: Sequence[Mapping[str, Tensor]], rows: list[int]) -> dict[str, Tensor]:
    """A copy of the given rows of the parts laid end to end. Large columns are copied once, in runs of rows."""
    values = [{name: values_of(c) if is_ragged(c) else c for name, c in part.items()} for part in parts]
    large = [name for name in parts[0] if sum(part[name].nbytes for part in values) >= _HUGE_PAGE_BYTES]
    runs = _runs([part[large[0]].size(0) for part in parts], rows) if large else []
    gathered = {}
    for name in large:
        nested = {is_ragged(part[name]) for part in parts}
        if not runs or len(nested) > 1 or sum(part[name].nbytes for part in values) < _RUN_BYTES * len(runs):
            continue
        if not is_ragged(parts[0][name]):
            gathered[name] = join_rows(name, [values[part][name][start:end] for part, start, end in runs])
            continue
        ends = [offsets_of(part[name]).tolist() for part in parts]
        slices = [values[part][name][ends[part][start] : ends[part][end]] for part, start, end in runs]
        lengths = torch.cat([offsets_of(part[name]).diff() for part in parts])
        gathered[name] = pack(join_rows(name, slices), _offsets_from(lengths[rows]))
    rest = {
        name: concat(name, [part[name] for part in parts]) if len(parts) > 1 else column
        for name, column in parts[0].items()
        if name not in gathered
    }
    gathered |= _take(rest, torch.tensor(rows, dtype=torch.int64))
    return {name: gathered[name] for name in parts[0]}


def _runs(sizes: list[int], rows: list[int]) -> list[tuple[int, int, int]]:
    """`rows` as runs of consecutive ones, each given as its part and its start and end there."""
    places = [(part, row) for part, size in enumerate(sizes) for row in range(size)]
    steps = groupby(enumerate(places[row] for row in rows), lambda step: (step[1][0], step[1][1] - step[0]))
    runs = [[place for _, place in run] for _, run in steps]
    return [(*run[0], run[-1][1] + 1) for run in runs]


def narrow(columns: Mapping[str, Tensor], start: int, count: int) -> dict[str, Tensor]:
    """A view of consecutive rows of every column."""
    views = {}
    for name, column in columns.items():
        if is_ragged(column):
            offsets = offsets_of(column)[start : start + count + 1]
            views[name] = pack(values_of(column)[offsets[0] : offsets[-1]], offsets - offsets[0])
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
    if not any(is_ragged(part) for part in parts):
        return join_rows(name, parts)
    if not all(is_ragged(part) for part in parts):
        raise ValueError(f"column {name!r} is ragged in some batches and dense in others")
    lengths = torch.cat([offsets_of(part).diff() for part in parts])
    return pack(join_rows(name, [values_of(part) for part in parts]), _offsets_from(lengths))


def move(column: Tensor, device: torch.device | str | int) -> Tensor:
    return pack(values_of(column).to(device), offsets_of(column)) if is_ragged(column) else column.to(device)


def equal(left: Tensor, right: Tensor) -> bool:
    """Whether two columns hold the same rows, with NaN equal to NaN."""
    if is_ragged(left) and is_ragged(right):
        return equal(offsets_of(left), offsets_of(right)) and equal(values_of(left), values_of(right))
    if is_ragged(left) or is_ragged(right) or left.shape != right.shape:
        return False
    return bool(((left == right) | (left.isnan() & right.isnan())).all())


def to_state(column: Tensor, compact: bool) -> tuple[Tensor, Tensor | None]:
    """A column as plain values and offsets. `compact` is for a pickler that writes the whole storage behind a view."""

    def plain(tensor: Tensor) -> Tensor:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor.clone() if compact and tensor.untyped_storage().nbytes() > tensor.nbytes else tensor

    return (plain(values_of(column)), plain(offsets_of(column))) if is_ragged(column) else (plain(column), None)


def join_objects(parts: list[Any]) -> Any:
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [value for part in parts for value in part]


def same(left: Any, right: Any) -> bool:
    """Equality of objects that looks inside arrays and takes NaN as equal to NaN."""
    if left is right:
        return True
    if all(isinstance(side, list | tuple) or getattr(side, "ndim", 0) for side in (left, right)):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(value, right[key]) for key, value in left.items())
    return bool(np.all(left == right) or (left != left and right != right))


def grouped(ids: Iterable[Hashable]) -> list[list[int]]:
    """The rows of each id, in order of first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for row, id in enumerate(ids):
        groups.setdefault(id, []).append(row)
    return list(groups.values())


def even_parts(rows: int, parts: int) -> list[list[int]]:
    """Consecutive rows, larger parts first."""
    size, extra = divmod(rows, parts)
    return [list(range(*ends)) for ends in pairwise(i * size + min(i, extra) for i in range(parts + 1))]
