"""A table of sequences that holds no padding."""

import builtins
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, overload

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from torch import Tensor
from torch.utils.data import DataLoader

from rl_controller import columns
from rl_controller.trajectory import Trajectory, columns_of

type Rows = list[int] | list[bool] | range | Tensor | np.ndarray


@dataclass(frozen=True)
class Row:
    """One row of a batch. Its tensors are views."""

    batch: TensorDict
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]


class Batch:
    """Columns with one entry per sequence, and metadata about them all.

    `batch` holds the tensor columns, dense or ragged, and `non_tensor_batch` holds lists or numpy arrays. `pop`,
    `rename` and `reorder` change the batch. The other methods return a new one with dictionaries of its own: those that
    pick rows also copy the tensors, and the rest share them.
    """

    batch: TensorDict
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]

    def __init__(
        self,
        batch: TensorDict | None = None,
        non_tensor_batch: Mapping[str, Iterable[Any]] | None = None,
        meta_info: Mapping[str, Any] | None = None,
    ) -> None:
        tensors = {} if batch is None else _as_columns(dict(batch.items()))
        size = batch.batch_size[0] if batch is not None and batch.batch_size else None
        self._fill(tensors, non_tensor_batch or {}, meta_info or {}, size)

    def _fill(
        self,
        tensors: Mapping[str, Tensor],
        objects: Mapping[str, Iterable[Any]],
        meta_info: Mapping[str, Any],
        size: int | None,
    ) -> "Batch":
        if both := tensors.keys() & objects.keys():
            raise ValueError(f"column {min(both)!r} is given both as a tensor and as Python objects")
        for name, values in objects.items():
            if isinstance(values, str | bytes | Mapping):
                raise ValueError(f"column {name!r} is a single {type(values).__name__}, not one value per row")
        self.non_tensor_batch = {name: v if isinstance(v, np.ndarray) else list(v) for name, v in objects.items()}
        counts = {name: column.size(0) for name, column in tensors.items()}
        counts |= {name: len(values) for name, values in self.non_tensor_batch.items()}
        if size is None:
            size = next(iter(counts.values()), 0)
        for name, count in counts.items():
            if count != size:
                raise ValueError(f"column {name!r} has {count} rows, but the batch has {size}")
        self.batch = TensorDict(dict(tensors.items()), batch_size=[size])
        self.meta_info = dict(meta_info)
        return self

    @classmethod
    def _blank(cls) -> "Batch":
        return cls.__new__(cls)

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, Any] | None = None,
        non_tensors: Mapping[str, Iterable[Any]] | None = None,
        meta_info: Mapping[str, Any] | None = None,
        num_batch_dims: int = 1,
        auto_padding: bool = False,
    ) -> "Batch":
        """Build a batch from columns. In `tensors`, a list of tensors or of lists becomes a ragged column.

        `auto_padding` asks that any number of rows divide among any number of ranks, which always holds.
        """
        if num_batch_dims != 1:
            raise ValueError(f"num_batch_dims={num_batch_dims} is not supported: a batch has one axis of rows")
        return cls._blank()._fill(_as_columns(tensors or {}), non_tensors or {}, meta_info or {}, None)

    @classmethod
    def from_single_dict(
        cls, data: Mapping[str, Any], meta_info: Mapping[str, Any] | None = None, auto_padding: bool = False
    ) -> "Batch":
        """Build a batch in which the tensors of `data` are tensor columns, and its arrays and lists object columns."""
        tensors = {name: value for name, value in data.items() if isinstance(value, Tensor)}
        objects = {name: value for name, value in data.items() if name not in tensors}
        return cls.from_dict(tensors, objects, meta_info, auto_padding=auto_padding)

    @classmethod
    def from_trajectories(cls, trajectories: Sequence[Trajectory]) -> "Batch":
        """One row per trajectory, with `media` if any has some. All of them must have the same open columns."""
        tensors, objects, tokens = columns_of(trajectories)
        return cls.from_dict(tensors, objects).with_tokens(**tokens)

    @classmethod
    def concat(cls, data: Sequence["Batch"]) -> "Batch":
        """The rows of all batches, in order. For each key of `meta_info`, the first batch that has it wins."""
        return cls._join(data)

    @classmethod
    def _join(cls, data: Sequence["Batch"], rows: list[int] | None = None) -> "Batch":
        """`concat(data)[rows]`, without copying large columns twice."""
        if not data:
            raise ValueError("there are no batches to concatenate")
        # Whoever built a batch from no rows could not know its columns or their types.
        parts = [part for part in data if len(part)] or data[:1]
        first = parts[0]
        for part in parts[1:]:
            odd = part._tensors.keys() ^ first._tensors.keys()
            if odd := odd | (part.non_tensor_batch.keys() ^ first.non_tensor_batch.keys()):
                raise ValueError(f"column {min(odd)!r} is missing from some of the batches")
        objects = {name: columns.join_objects([part[name] for part in parts]) for name in first.non_tensor_batch}
        meta_info = {key: value for part in reversed(data) for key, value in part.meta_info.items()}
        joined = cls._blank()._fill({}, objects, meta_info, sum(map(len, parts)))
        if rows is None:
            return joined._with({name: columns.concat(name, [part[name] for part in parts]) for name in first._tensors})
        return joined._of_rows(columns.gather([part._tensors for part in parts], rows), rows)

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return cast(dict[str, Tensor], dict(self.batch.items()))

    def __len__(self) -> int:
        return self.batch.batch_size[0]

    def __contains__(self, name: str) -> bool:
        return name in self.non_tensor_batch or name in self._tensors

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows, columns={[*self._tensors, *self.non_tensor_batch]})"

    @overload
    def __getitem__(self, key: str) -> Any: ...
    @overload
    def __getitem__(self, key: int) -> Row: ...
    @overload
    def __getitem__(self, key: builtins.slice | Rows) -> "Batch": ...
    def __getitem__(self, key: str | int | builtins.slice | Rows) -> Any:
        """A column by its name, a row by its number, or a batch of the rows picked by a slice, indices or a mask."""
        if isinstance(key, str):
            if key not in self:
                raise KeyError(f"no column {key!r} in {self}")
            return self.non_tensor_batch[key] if key in self.non_tensor_batch else self.batch[key]
        if isinstance(key, int | np.integer):
            one = self._view([range(len(self))[key]])
            tensors = {
                name: column.values() if column.is_nested else column[0] for name, column in one._tensors.items()
            }
            objects = {name: values[0] for name, values in one.non_tensor_batch.items()}
            return Row(TensorDict(cast(Any, tensors), batch_size=[]), objects, one.meta_info)
        if isinstance(key, np.ndarray):
            key = key.copy()  # torch refuses negative strides.
        index = torch.as_tensor(range(len(self))[key] if isinstance(key, slice) else key, device="cpu")
        if index.ndim != 1 or (index.is_floating_point() and len(index)):
            raise TypeError(f"rows are picked by a slice, a list of indices or a mask, not by {key!r}")
        rows = torch.arange(len(self))[index if index.dtype == torch.bool else index.long()].tolist()
        return self._of_rows(columns.gather([self._tensors], rows), rows)

    def _view(self, rows: list[int]) -> "Batch":
        """These rows, without copying their tensors if they are consecutive."""
        if not rows or rows != list(range(rows[0], rows[0] + len(rows))):
            return self[rows]
        return self._of_rows(columns.narrow(self._tensors, rows[0], len(rows)), rows)

    def _of_rows(self, tensors: Mapping[str, Tensor], rows: list[int]) -> "Batch":
        objects = {
            name: values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows]
            for name, values in self.non_tensor_batch.items()
        }
        return self._blank()._fill(tensors, objects, self.meta_info, len(rows))

    def slice(self, start: int | None = None, end: int | None = None, step: int | None = None) -> "Batch":
        return self[start:end:step]

    def select_idxs(self, idxs: Rows) -> "Batch":
        return self[idxs]

    def reorder(self, indices: Rows) -> None:
        """Put the rows in this order, in place."""
        picked = self[indices]
        self.batch, self.non_tensor_batch = picked.batch, picked.non_tensor_batch

    def repeat(self, repeat_times: int = 2, interleave: bool = True) -> "Batch":
        """Every row several times: a, a, b, b, or without `interleave` a, b, a, b."""
        rows = torch.arange(len(self))
        return self[rows.repeat_interleave(repeat_times) if interleave else rows.repeat(repeat_times)]

    def make_iterator(
        self,
        mini_batch_size: int,
        epochs: int,
        seed: int | None = None,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator["Batch"]:
        """Mini-batches, `epochs` times over. The last of an epoch may be smaller.

        A `DataLoader` picks the rows, so `dataloader_kwargs={"shuffle": True}` shuffles them by `seed`.
        """
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        rows: Any = range(len(self))
        loader = DataLoader(rows, mini_batch_size, generator=generator, **dataloader_kwargs or {})
        return (self[picked] for _ in range(epochs) for picked in loader)

    def _ragged(self, name: str) -> Tensor:
        column: Tensor = self[name]
        if not columns.is_ragged(column):
            raise ValueError(f"column {name!r} is not ragged")
        return column

    def flat(self, name: str) -> Tensor:
        """The values of a ragged column, all rows end to end."""
        return columns.values_of(self._ragged(name))

    def lengths(self, name: str) -> list[int]:
        """The length of each row of a ragged column."""
        return columns.offsets_of(self._ragged(name)).diff().tolist()

    def rows(self, name: str) -> list[Tensor]:
        """The rows of a ragged column, as views."""
        return list(self.flat(name).split_with_sizes(self.lengths(name)))

    def groups(self) -> list[list[int]]:
        """The row indices of each `group_id`, in order of first appearance."""
        ids = self["group_id"]
        return columns.grouped(ids.tolist() if isinstance(ids, Tensor) else ids)

    def _with(self, tensors: Mapping[str, Tensor]) -> "Batch":
        return self._blank()._fill({**self._tensors, **tensors}, self.non_tensor_batch, self.meta_info, len(self))

    def with_columns(self, /, **tensors: Tensor) -> "Batch":
        """Add or replace columns that have one entry per sequence."""
        return self._with(_as_columns(tensors))

    def with_tokens(self, /, **flat_tensors: Tensor) -> "Batch":
        """Add or replace ragged columns, each given as one value per token of `flat("response_ids")`."""
        tokens = len(self.flat("response_ids"))
        for name, values in flat_tensors.items():
            if values.is_nested or values.shape[:1] != (tokens,):
                advice = ". For a value for each row, use with_columns." if values.shape[:1] == (len(self),) else ""
                shape = tuple(values.shape)
                raise ValueError(f"column {name!r} has shape {shape} for {tokens} response tokens{advice}")
        offsets = columns.offsets_of(self["response_ids"])
        return self._with({name: columns.pack(values, offsets) for name, values in flat_tensors.items()})

    def to(self, device: torch.device | str | int) -> "Batch":
        """The same batch with its tensor columns on `device`."""
        return self._with({name: columns.move(column, device) for name, column in self._tensors.items()})

    def select(
        self,
        batch_keys: Iterable[str] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
        deepcopy: bool = False,
    ) -> "Batch":
        """Keep the named tensor columns, object columns and metadata. `None` keeps all of its kind.

        `deepcopy` copies the objects and the metadata, but not the tensors.
        """
        objects = _pick(self.non_tensor_batch, non_tensor_batch_keys), _pick(self.meta_info, meta_info_keys)
        objects = copy.deepcopy(objects) if deepcopy else objects
        return self._blank()._fill(_pick(self._tensors, batch_keys), *objects, len(self))

    def pop(
        self,
        batch_keys: Iterable[str] | None = None,
        non_tensor_batch_keys: Iterable[str] | None = None,
        meta_info_keys: Iterable[str] | None = None,
    ) -> "Batch":
        """Remove the named tensor columns, object columns and metadata, and return them as a batch."""
        taken = self.select(batch_keys or (), non_tensor_batch_keys or (), meta_info_keys or ())
        self.batch = self.batch.exclude(*taken._tensors)
        self.non_tensor_batch = {k: v for k, v in self.non_tensor_batch.items() if k not in taken.non_tensor_batch}
        self.meta_info = {key: value for key, value in self.meta_info.items() if key not in taken.meta_info}
        return taken

    def rename(self, old_keys: str | Sequence[str], new_keys: str | Sequence[str]) -> "Batch":
        """Rename columns in place, and return this batch."""
        old, new = ([keys] if isinstance(keys, str) else keys for keys in (old_keys, new_keys))
        if len(old) != len(new):
            raise ValueError(f"there are {len(old)} old_keys but {len(new)} new_keys")
        names = {name: name for name in [*self._tensors, *self.non_tensor_batch]}
        names |= dict(zip(_pick(names, old), new, strict=True))
        if len(set(names.values())) < len(names):
            raise ValueError(f"renaming {list(old)} to {list(new)} gives two columns the same name")
        tensors = {names[name]: column for name, column in self._tensors.items()}
        objects = {names[name]: values for name, values in self.non_tensor_batch.items()}
        return self._fill(tensors, objects, self.meta_info, len(self))

    def to_tensordict(self) -> TensorDict:
        """One TensorDict, with object columns as `NonTensorStack` and metadata as `NonTensorData`."""
        if both := [key for key in self.meta_info if key in self]:
            raise ValueError(f"{both[0]!r} is both a column and a key of meta_info")
        entries: dict[Any, Any] = dict(self._tensors)
        entries |= {name: NonTensorStack(*map(NonTensorData, values)) for name, values in self.non_tensor_batch.items()}
        entries |= {key: NonTensorData(value) for key, value in self.meta_info.items()}
        return TensorDict(entries, batch_size=[len(self)])

    def union(self, other: "Batch") -> "Batch":
        """The columns of both batches, which must agree on those they share. In `meta_info`, `other` wins."""
        tensors, objects = self._tensors | other._tensors, self.non_tensor_batch | other.non_tensor_batch
        merged = self._blank()._fill(tensors, objects, self.meta_info | other.meta_info, len(self))
        differing = [name for name, column in self._tensors.items() if not columns.equal(column, tensors[name])]
        differing += [key for key, rows in self.non_tensor_batch.items() if not columns.same(rows, objects[key])]
        if differing:
            raise ValueError(f"column {differing[0]!r} differs between the two batches")
        return merged

    def chunk(self, chunks: int) -> list["Batch"]:
        """Exactly `chunks` contiguous parts, larger ones first, whose sizes differ by at most one and may be 0."""
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        return [self[part] for part in columns.even_parts(len(self), chunks)]

    def split(self, split_size: int) -> list["Batch"]:
        """Contiguous parts of `split_size` rows; the last may be smaller."""
        if split_size < 1:
            raise ValueError(f"split_size must be at least 1, not {split_size}")
        return [self[start : start + split_size] for start in range(0, len(self), split_size)]

    def __getstate__(self, compact: bool = True) -> tuple[Any, ...]:
        tensors = {name: columns.to_state(column, compact) for name, column in self._tensors.items()}
        return tensors, self.non_tensor_batch, self.meta_info, len(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        parts, *rest = state
        tensors = {
            name: values if offsets is None else columns.pack(values, offsets)
            for name, (values, offsets) in parts.items()
        }
        self._fill(tensors, *rest)


DataProto = Batch


def pad_dataproto_to_divisor(data: Batch, size_divisor: int) -> tuple[Batch, int]:
    """`data` with its first rows repeated until their number divides by `size_divisor`, and how many were added."""
    if size_divisor < 1:
        raise ValueError(f"size_divisor must be at least 1, not {size_divisor}")
    added = -len(data) % size_divisor
    return data[[row % len(data) for row in range(len(data) + added)]], added


def unpad_dataproto(data: Batch, pad_size: int) -> Batch:
    return data[: len(data) - pad_size]


def _as_columns(values: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {name: columns.as_column(name, value) for name, value in values.items()}


def _pick[T](values: dict[str, T], keys: Iterable[str] | None) -> dict[str, T]:
    return values if keys is None else {key: values[key] for key in keys}
