"""Rows from files, the hub or memory, each knowing where it came from."""

import os
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_config import Config, ConfigError, DataConfig, hub_dataset, named_sources, paths_of, require, source_names
from rl_config.support.reasoning_gym import PREFIX as GYM_PREFIX
from rl_config.support.task_sets import PREFIX as TASK_SET_PREFIX
from rl_trainer.data.formats.arrow import dataset_rows, is_dataset
from rl_trainer.data.formats.files import MAX_ROW_DEPTH, TOO_DEEP, numbered, read_file
from rl_trainer.data.formats.hub import read_hub
from rl_trainer.data.formats.reasoning_gym import read_reasoning_gym
from rl_trainer.data.formats.task_sets import check_task_set_agents, read_task_set

MAX_ROW_BYTES = 256 << 20

_PARTS = re.compile(r"(.*?)(?:(?<=\.xlsx)@([^/\[]+))?(?:@\[(-?\d+)?:(-?\d+)?\])?", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    origin: str
    """Its place, for messages: "/data/train.jsonl, line 3"."""
    source: str = field(default="", compare=False)
    """Its file or data set."""
    source_name: str | None = field(default=None, compare=False)
    """The name that the config gives to its source."""

    @property
    def part(self) -> tuple[str, str | None]:
        """Equal for rows that use the same columns."""
        return self.source, self.source_name


def read_rows(
    sources: Iterable[str | os.PathLike[str] | Mapping[str, Any]], key: str, config: DataConfig | None = None
) -> list[Row]:
    """The rows of all sources in order. A source is a file, a hub id or one row; `key` names them in messages."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    elif is_dataset(sources):
        sources = dataset_rows(sources)
    config = config or DataConfig()
    rows = []
    for place, source in numbered(sources):
        if not isinstance(source, str | os.PathLike):
            rows.append(_row(source, key, place))
            continue
        if isinstance(source, str) and source.startswith(GYM_PREFIX):
            name = source
            found = [_row(record, source, where) for where, record in read_reasoning_gym(source, key)]
        elif isinstance(source, str) and source.startswith(TASK_SET_PREFIX):
            name = source
            found = [_row(record, source, where) for where, record in read_task_set(source, key)]
        elif isinstance(source, str) and (dataset := hub_dataset(source, Path.cwd())):
            name = source
            found = [_row(record, source, where) for where, record in read_hub(dataset, source, key, config)]
        else:
            name = os.path.abspath(os.path.expanduser(source))
            found = _read_part(name, key, config)
        if not found:
            raise ConfigError(f"{key}: {name} is empty: it has no rows.")
        rows += found
    return rows


def read_split(config: Config, split: str, rows: Iterable[Mapping[str, Any]] | None = None) -> list[Row]:
    """The rows of `data.train` or `data.val`, or `rows` in their place."""
    key = f"data.{split}"
    if rows is None:
        require(config, key)
        check_task_set_agents(config, split)
        if not (sources := named_sources(config, split)):
            return with_source_names(read_rows(getattr(config.data, split), key, config.data), config)
        return [
            Row(row.values, row.origin, row.source, name)
            for name, source in sources.items()
            for row in read_rows(paths_of(source), key, config.data)
        ]
    rows = list(rows)
    if not all(isinstance(row, Mapping) for row in rows) or (split == "train" and not rows):
        raise ConfigError(
            f"{split}_rows must hold a mapping for each row, such as {{'prompt': '...'}}. "
            f"For a DataFrame, pass its to_dict('records'). Files are named in {key}."
        )
    return with_source_names(read_rows(rows, key), config)


def with_source_names(rows: list[Row], config: Config) -> list[Row]:
    """Rows from no named source, each given to the one that its column `source` names, if the config knows that."""
    if not (names := source_names(config)):
        return rows
    return [
        replace(row, source_name=name) if isinstance(name := row.values.get("source"), str) and name in names else row
        for row in rows
    ]


def _read_part(name: str, key: str, config: DataConfig) -> list[Row]:
    """A file's rows. Its name may go on with `@sheet` and `@[start:end]`."""
    parts = None if os.path.exists(name) else _PARTS.fullmatch(name)
    path, sheet, start, end = parts.groups() if parts else (name, None, None, None)
    source = f"{path}@{sheet}" if sheet else path
    rows = [_row(record, source, place) for place, record in read_file(Path(path), key, config, sheet)]
    return rows[int(start) if start else None : int(end) if end else None]


def _row(record: Any, source: str, place: str) -> Row:
    origin = f"{source}, {place}"
    if not isinstance(record, Mapping):
        raise ConfigError(f"{origin}: a row must be an object with named columns, not {reprlib.repr(record)}.")
    _check_size(record.values(), origin)
    # Each line of JSON would otherwise keep its own copy of the names.
    return Row({sys.intern(k) if type(k) is str else k: v for k, v in record.items()}, origin, source)


def _check_size(level: Iterable[Any], origin: str) -> None:
    size = 0
    for _ in range(MAX_ROW_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, (str, bytes)):
                size += len(value)
            elif isinstance(value, (dict, list)):
                size += 8 * len(value)
                below += value.values() if isinstance(value, dict) else value
        if size > MAX_ROW_BYTES:
            raise ConfigError(f"{origin}: this row is larger than {MAX_ROW_BYTES >> 20} MiB, which is the limit.")
        if not (level := below):
            return
    raise ConfigError(f"{origin}: {TOO_DEEP}")
