"""Rows of Parquet files and `datasets` objects, with the values that their writers meant.

Python would show the 32-bit float 0.1 as 0.10000000149011612, and a JSON column's "Lima" with its quotes.
"""

import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

Restore = Callable[[Any], Any]


def table_rows(table: Any) -> Iterable[dict[str, Any]]:
    """The rows of a pyarrow table."""
    restore = _for_fields(table.schema, parse_json=True)
    rows: list[dict[str, Any]] = table.to_pylist()
    return map(restore, rows) if restore else rows


def is_dataset(rows: object) -> bool:
    """Whether it is a `datasets.Dataset`, without importing that library."""
    return "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].Dataset)


def dataset_rows(dataset: Any) -> Iterable[dict[str, Any]]:
    """The rows of a `datasets.Dataset`, which parses its JSON columns itself."""
    restore = _for_fields(dataset.features.arrow_schema, parse_json=False)
    return map(restore, dataset) if restore and dataset.format["type"] is None else iter(dataset)


def _for_fields(fields: Iterable[Any], parse_json: bool) -> Restore | None:
    by_name = {field.name: restore for field in fields if (restore := _for_type(field.type, parse_json))}
    if not by_name:
        return None

    def restore_fields(values: Any) -> Any:
        if not isinstance(values, dict):  # `datasets` has decoded it, as it does with audio.
            return values
        return values | {name: by_name[name](values[name]) for name in by_name if values.get(name) is not None}

    return restore_fields


def _for_type(kind: Any, parse_json: bool) -> Restore | None:
    """What restores a value of this Arrow type; None if it is right as it comes."""
    import numpy
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads if parse_json else None
    if types.is_float32(kind) or types.is_float16(kind):
        narrow = numpy.float32 if types.is_float32(kind) else numpy.float16
        # A whole number is exact, and its shortest digits could be those of another one.
        return lambda value: float(value) if float(value).is_integer() else float(str(narrow(value)))
    if types.is_struct(kind):
        return _for_fields(kind, parse_json)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        restore = _for_type(kind.value_type, parse_json)
        return restore and (lambda items: [None if item is None else restore(item) for item in items])
    return None
