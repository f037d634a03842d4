"""Stand-ins for results that the driver passes on without fetching them. Unpickling one yields its value."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import getitem
from types import NoneType
from typing import Any

from rl_controller.batch import Batch
from rl_controller.shares import Outline


class Remote:
    """Stands for `load(*args)`. `kind` is the value's type where known, and `length` its length."""

    def __init__(self, load: Callable[..., Any], *args: Any, kind: type = object, length: int = 0) -> None:
        self._recipe = load, args
        self.kind, self.length = kind, length

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __getitem__(self, index: int) -> "Remote":
        return Remote(getitem, self, index)


class RemoteBatch:
    """Stands for a batch whose row i is row `places[i][1]` of the batch `places[i][0]`."""

    def __init__(
        self, places: list[tuple[Remote, int]], outline: Outline, meta_info: dict[str, Any], sample: Remote
    ) -> None:
        self._places, self.outline, self._meta_info = places, outline, meta_info
        # A batch of no rows takes its columns from here.
        self._sample = sample

    @classmethod
    def _join(cls, parts: Sequence["RemoteBatch"], rows: list[int] | None) -> "RemoteBatch":
        """The given rows of the concatenated parts, as `Batch._join` gives them."""
        filled = [part for part in parts if len(part)] or parts[:1]
        names = [name for name in filled[0].outline.columns if all(name in part.outline.columns for part in filled)]
        columns = {name: [value for part in filled for value in part.outline.columns[name]] for name in names}
        places = [place for part in filled for place in part._places]
        meta_info = {key: value for part in reversed(parts) for key, value in part._meta_info.items()}
        joined = cls(places, Outline(len(places), columns), meta_info, filled[0]._sample)
        return joined if rows is None else joined[rows]

    def __len__(self) -> int:
        return self.outline.size

    def __getitem__(self, rows: list[int]) -> "RemoteBatch":
        columns = {name: [values[row] for row in rows] for name, values in self.outline.columns.items()}
        places = [self._places[row] for row in rows]
        return RemoteBatch(places, Outline(len(rows), columns), self._meta_info, self._sample)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the batches that hold some of the rows are named, and so fetched.
        batches = list(dict.fromkeys(batch for batch, _ in self._places)) or [self._sample]
        starts = dict(zip(batches, accumulate((batch.length for batch in batches), initial=0), strict=False))
        return _assemble, (batches, [starts[batch] + row for batch, row in self._places], self._meta_info)


def _assemble(batches: list[Batch], rows: list[int], meta_info: dict[str, Any]) -> Batch:
    joined = batches[0]._view(rows) if len(batches) == 1 else Batch._join(batches, rows)
    joined.meta_info = dict(meta_info)
    return joined


def describe(value: Any) -> tuple[type, Any]:
    """The little that the driver needs to know of a result to pass it on."""
    if isinstance(value, Batch):
        return Batch, (Outline.of(value), value.meta_info)
    kind = next(kind for kind in (list, tuple, dict, NoneType, object) if isinstance(value, kind))
    return kind, len(value) if kind in (list, tuple) else 0


def stand_in(description: tuple[type, Any], load: Callable[..., Any], *args: Any) -> Remote | RemoteBatch | None:
    """A stand-in for `load(*args)`, given what `describe` said of that value."""
    kind, details = description
    if kind is Batch:
        outline, meta_info = details
        batch = Remote(load, *args, kind=Batch, length=outline.size)
        return RemoteBatch([(batch, row) for row in range(outline.size)], outline, meta_info, batch)
    return None if kind is NoneType else Remote(load, *args, kind=kind, length=details)
