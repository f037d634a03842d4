"""Rows from files, the hub or memory, each knowing where it came from."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl_config import ConfigError
from rl_config.paths import HubDataset, hub_dataset
from rl_trainer.data.files import Records, numbered, read_file


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: str
    """Its place, for messages: "/data/train.jsonl, line 3"."""
    source: str = field(default="", compare=False)
    """Rows of one source use the same columns."""


def read_rows(sources: Iterable[str | os.PathLike[str] | Mapping[str, Any]], key: str) -> list[Row]:
    """The rows of all sources in order. A source is a file, a hub id or one row; `key` names them in messages."""
    if isinstance(sources, str | os.PathLike):
        sources = [sources]
    rows = []
    for place, source in numbered(sources):
        if not isinstance(source, str | os.PathLike):
            rows.append(_row(source, key, place))
            continue
        if isinstance(source, str) and (dataset := hub_dataset(source, Path.cwd())):
            name, records = source, _read_hub(dataset, source, key)
        else:
            name = os.path.abspath(os.path.expanduser(source))
            records = read_file(Path(name), key)
        found = [_row(record, name, where) for where, record in records]
        if not found:
            raise ConfigError(f"{key}: {name} is empty: it has no rows.")
        rows += found
    return rows


def _row(record: Any, source: str, place: str) -> Row:
    origin = f"{source}, {place}"
    if not isinstance(record, Mapping):
        raise ConfigError(f"{origin}: a row must be an object with named columns, not {reprlib.repr(record)}.")
    return Row(dict(record), origin, source)


def _read_hub(dataset: HubDataset, source: str, key: str) -> Records:
    import datasets

    try:
        loaded = datasets.load_dataset(dataset.name, dataset.subset, split=dataset.split)
    except Exception as error:  # Its errors for network, access, subset and split share no narrower base.
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise ConfigError(
            f"{key}: {source} is not a local file, and can't be loaded from the hub: {reason}. "
            "A hub data set is written owner/name:split or owner/name:subset:split."
        ) from None
    if dataset.split:
        return numbered(loaded)
    wanted = ["train"] if key == "data.train" else ["validation", "test"]
    for split in wanted:
        if split in loaded:
            return numbered(loaded[split])
    raise ConfigError(
        f"{key}: {source} has no split {' or '.join(wanted)}, only {', '.join(loaded)}. Name one as {source}:SPLIT."
    )
