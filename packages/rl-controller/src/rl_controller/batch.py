"""A table of sequences that holds no padding."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, cast, overload

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_controller import columns
from rl_controller.trajectory import Trajectory


class Batch:
    """Columns with one entry per sequence, and metadata about them all.

    `batch` holds the tensor columns, dense or ragged, and `non_tensor_batch` holds lists of Python objects. Methods
    return a new batch with dictionaries of its own. Those that pick rows also copy the tensors; the others share them.
    """

    batch: TensorDict
    non_tensor_batch: dict[str, list[Any]]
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
        self.non_tensor_batch = {name: list(values) for name, values in objects.items()}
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
    ) -> "Batch":
        """Build a batch from columns. In `tensors`, a list of tensors or of lists becomes a ragged column."""
        return cls._blank()._fill(_as_columns(tensors or {}), non_tensors or {}, meta_info or {}, None)

    @classmethod
    def from_trajectories(cls, trajectories: Sequence[Trajectory]) -> "Batch":
        """One row per trajectory. All of them must have the same open columns."""
        batch = cls.from_dict(
            {
                "prompt_ids": columns.ragged("prompt_ids", [t.prompt_ids for t in trajectories], torch.int64),
                "response_ids": columns.ragged("response_ids", [t.response_ids for t in trajectories], torch.int64),
                "group_id": torch.tensor([t.group_id for t in trajectories], dtype=torch.int64),
                "episode_id": torch.tensor([t.episode_id for t in trajectories], dtype=torch.int64),
                "truncated": torch.tensor([t.truncated for t in trajectories], dtype=torch.bool),
            },
            {"row": [t.row for t in trajectories], "versions": [t.versions for t in trajectories]},
        )
        tokens = {
            "loss_mask": columns.join_rows("loss_mask", [t.loss_mask for t in trajectories], torch.bool),
            "sampler_logprobs": columns.join_rows("logprobs", [t.logprobs for t in trajectories], torch.float32),
        }
        for name in dict.fromkeys(name for t in trajectories for name in t.columns):
            if name in batch or name in tokens:
                raise ValueError(f"the open column {name!r} has the name of a built-in one")
            if not all(name in t.columns for t in trajectories):
                raise ValueError(f"column {name!r} is missing from some trajectories")
            tokens[name] = columns.join_rows(name, [t.columns[name] for t in trajectories])
        return batch.with_tokens(**tokens)

    @classmethod
    def concat(cls, data: Sequence["Batch"]) -> "Batch":
        """The rows of all batches, in order. For each key of `meta_info`, the first batch that has it wins."""
        if not data:
            raise ValueError("there are no batches to concatenate")
        # Whoever built a batch from no rows could not know its columns or their types.
        parts = [part for part in data if len(part)] or data[:1]
        first = parts[0]
        for part in parts[1:]:
            odd = part._tensors.keys() ^ first._tensors.keys()
            if odd := odd | (part.non_tensor_batch.keys() ^ first.non_tensor_batch.keys()):
                raise ValueError(f"column {min(odd)!r} is missing from some of the batches")
        return cls._blank()._fill(
            {name: columns.concat(name, [part[name] for part in parts]) for name in first._tensors},
            {name: [value for part in parts for value in part[name]] for name in first.non_tensor_batch},
            {key: value for part in reversed(data) for key, value in part.meta_info.items()},
            sum(map(len, parts)),
        )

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
    def __getitem__(self, key: slice | list[int] | list[bool] | range | Tensor) -> "Batch": ...
    def __getitem__(self, key: str | slice | list[int] | list[bool] | range | Tensor) -> Any:
        """A column by its name, or a batch of the rows picked by a slice, indices or a mask."""
        if isinstance(key, str):
            if key not in self:
                raise KeyError(f"no column {key!r} in {self}")
            return self.non_tensor_batch[key] if key in self.non_tensor_batch else self.batch[key]
        index = torch.as_tensor(range(len(self))[key] if isinstance(key, slice) else key, device="cpu")
        if index.ndim != 1 or (index.is_floating_point() and len(index)):
            raise TypeError(f"rows are picked by a slice, a list of indices or a mask, not by {key!r}")
        rows = torch.arange(len(self))[index if index.dtype == torch.bool else index.long()]
        picked = rows.tolist()
        objects = {name: [values[row] for row in picked] for name, values in self.non_tensor_batch.items()}
        return self._blank()._fill(columns.take(self._tensors, rows), objects, self.meta_info, len(picked))

    def _ragged(self, name: str) -> Tensor:
        column = self[name]
        if not (isinstance(column, Tensor) and column.is_nested):
            raise ValueError(f"column {name!r} is not ragged")
        return column

    def flat(self, name: str) -> Tensor:
        """The values of a ragged column, all rows end to end."""
        return self._ragged(name).values()

    def lengths(self, name: str) -> list[int]:
        """The length of each row of a ragged column."""
        return columns.offsets_of(self._ragged(name)).diff().tolist()

    def rows(self, name: str) -> list[Tensor]:
        """The rows of a ragged column, as views."""
        return list(self.flat(name).split_with_sizes(self.lengths(name)))

    def groups(self) -> list[list[int]]:
        """The row indices of each `group_id`, in order of first appearance."""
        ids = self["group_id"]
        groups: dict[Any, list[int]] = {}
        for row, group_id in enumerate(ids.tolist() if isinstance(ids, Tensor) else ids):
            groups.setdefault(group_id, []).append(row)
        return list(groups.values())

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
                raise ValueError(f"column {name!r} has shape {tuple(values.shape)} for {tokens} response tokens")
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
    ) -> "Batch":
        """Keep the named tensor columns, object columns and metadata. `None` keeps all of its kind."""
        return self._blank()._fill(
            _pick(self._tensors, batch_keys),
            _pick(self.non_tensor_batch, non_tensor_batch_keys),
            _pick(self.meta_info, meta_info_keys),
            len(self),
        )

    def union(self, other: "Batch") -> "Batch":
        """The columns of both batches, which must agree on those they share. In `meta_info`, `other` wins."""
        tensors, objects = self._tensors | other._tensors, self.non_tensor_batch | other.non_tensor_batch
        merged = self._blank()._fill(tensors, objects, self.meta_info | other.meta_info, len(self))
        differing = [name for name, column in self._tensors.items() if not columns.equal(column, tensors[name])]
        differing += [name for name, values in self.non_tensor_batch.items() if values != objects[name]]
        if differing:
            raise ValueError(f"column {differing[0]!r} differs between the two batches")
        return merged

    def chunk(self, chunks: int) -> list["Batch"]:
        """Exactly `chunks` contiguous parts, larger ones first, whose sizes differ by at most one and may be 0."""
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        size, extra = divmod(len(self), chunks)
        return [self[start:end] for start, end in pairwise(i * size + min(i, extra) for i in range(chunks + 1))]

    def split(self, split_size: int) -> list["Batch"]:
        """Contiguous parts of `split_size` rows; the last may be smaller."""
        if split_size < 1:
            raise ValueError(f"split_size must be at least 1, not {split_size}")
        return [self[start : start + split_size] for start in range(0, len(self), split_size)]

    def __getstate__(self) -> tuple[Any, ...]:
        tensors = {name: columns.to_state(column) for name, column in self._tensors.items()}
        return tensors, self.non_tensor_batch, self.meta_info, len(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        parts, *rest = state
        tensors = {
            name: values if offsets is None else columns.pack(values, offsets)
            for name, (values, offsets) in parts.items()
        }
        self._fill(tensors, *rest)


DataProto = Batch


def _as_columns(values: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {name: columns.as_column(name, value) for name, value in values.items()}


def _pick[T](values: dict[str, T], keys: Iterable[str] | None) -> dict[str, T]:
    return values if keys is None else {key: values[key] for key in keys}
