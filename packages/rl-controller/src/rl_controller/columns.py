"""Columns: dense tensors with an entry per row, ragged ones stored as jagged nested tensors, and Python objects.

Ragged columns are always handled as values and offsets. The operators of nested tensors are slow, and few of them
accept an empty selection or work along the row axis. Even making one, or asking for its values or for `is_nested`, runs
hundreds of lines of Python, which the first functions here avoid.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

# torch.nested.nested_tensor_from_jagged builds the same view, but logs an unrelated warning about tracing.
from torch.nested._internal.nested_tensor import NestedTensor, nested_view_from_values_offsets

_HUGE_PAGE_BYTES = 2**22
_RUN_BYTES = 2**8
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
    if not _are_plain_and_alike(parts) or sum(part.nbytes for part in parts) < _HUGE_PAGE_BYTES:
        return torch.cat(parts)
    joined = np.concatenate([bytes_of(part) for part in parts])
    return torch.from_numpy(joined).view(parts[0].dtype).view(-1, *parts[0].shape[1:]).detach()


def _are_plain_and_alike(parts: list[Tensor]) -> bool:
    kind = parts[0].dtype, parts[0].shape[1:]
    return all(p.is_cpu and not p.requires_grad and not p.is_nested and (p.dtype, p.shape[1:]) == kind for p in parts)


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
    gathered, runs = {}, None
    for name in parts[0] if rows else ():
        pieces = [part[name] for part in parts]
        values = [values_of(piece) if is_ragged(piece) else piece for piece in pieces]
        size = sum(each.nbytes for each in values)
        if size < _HUGE_PAGE_BYTES or len(set(map(is_ragged, pieces))) > 1:
            continue
        runs = runs or _Runs([piece.size(0) for piece in pieces], rows)
        if size < _RUN_BYTES * len(runs.parts):
            continue
        if is_ragged(pieces[0]):
            # Each part has one more offset than rows.
            offsets = np.concatenate([offsets_of(piece).cpu().numpy() for piece in pieces])
            starts, ends = (offsets[runs.rows + runs.part_of_row + shift] for shift in (0, 1))
            joined = _join_spans(name, values, runs.parts, starts[runs.firsts], ends[runs.lasts])
            gathered[name] = pack(joined, _offsets_from(torch.from_numpy(ends - starts)))
        else:
            places = runs.place_in_part
            gathered[name] = _join_spans(name, values, runs.parts, places[runs.firsts], places[runs.lasts] + 1)
    rest = {
        name: concat(name, [part[name] for part in parts]) if len(parts) > 1 else column
        for name, column in parts[0].items()
        if name not in gathered
    }
    gathered |= _take(rest, torch.tensor(rows, dtype=torch.int64))
    return {name: gathered[name] for name in parts[0]}


class _Runs:
    """Rows of parts that are laid end to end, as runs of consecutive ones within a part.

    Attributes:
        firsts: For each run, the place in `rows` of its first row.
        lasts: The same of its last row.
        parts: Each run's part.
    """

    def __init__(self, sizes: list[int], rows: list[int]) -> None:
        self.rows, starts = np.array(rows), np.cumsum([0, *sizes])
        self.part_of_row = np.searchsorted(starts, self.rows, side="right") - 1
        self.place_in_part = self.rows - starts[self.part_of_row]
        breaks = np.flatnonzero((np.diff(self.rows) != 1) | (np.diff(self.part_of_row) != 0))
        self.firsts, self.lasts = np.append(0, breaks + 1), np.append(breaks, len(rows) - 1)
        self.parts: list[int] = self.part_of_row[self.firsts].tolist()


def _join_spans(name: str, values: list[Tensor], parts: list[int], starts: np.ndarray, ends: np.ndarray) -> Tensor:
    """`values[part][start:end]` of each span, end to end."""
    spans = zip(parts, starts.tolist(), ends.tolist(), strict=True)
    if not _are_plain_and_alike(values) or not (ends > starts).any():
        return join_rows(name, [values[part][start:end] for part, start, end in spans])
    shape, data = values[0].shape[1:], list(map(bytes_of, values))
    width = values[0].element_size() * shape.numel()
    joined = np.concatenate([data[part][start * width : end * width] for part, start, end in spans])
    return torch.from_numpy(joined).view(values[0].dtype).view(-1, *shape).detach()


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
    if left is right:
        return True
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
