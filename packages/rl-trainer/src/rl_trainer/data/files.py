"""Readers of data files. Each yields a record with its place in the file, such as "line 3"."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rl_config import ConfigError

Records = Iterator[tuple[str, Any]]


def read_file(path: Path, key: str) -> Records:
    try:
        if not path.exists():
            raise ConfigError(f"{key}: the file {path} does not exist.")
        if path.is_dir():
            raise ConfigError(f"{key}: {path} is a folder. List the data files themselves.")
        if path.suffix.lower() not in _READERS:
            raise ConfigError(f"{key}: the name of {path} must end in one of {', '.join(_READERS)}.")
        yield from _READERS[path.suffix.lower()](path)
    except OSError as error:
        raise ConfigError(f"{key}: can't read {path}: {error.strerror or error}.") from None


def numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _text(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def _jsonl(path: Path) -> Records:
    # str.splitlines would also split at U+2028, which JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _text(path)), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise _bad_json(path, number, error) from None


def _json(path: Path) -> Records:
    text = _text(path)
    try:
        records = json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.lstrip().startswith("{"):
            return _jsonl(path)  # `datasets` and pandas write JSON Lines under this suffix.
        raise _bad_json(path, error.lineno, error) from None
    if not isinstance(records, list):
        raise ConfigError(f'{path} must hold a list of rows, as in [{{"prompt": "..."}}].')
    return numbered(records)


def _bad_json(path: Path, line: int, error: json.JSONDecodeError) -> ConfigError:
    return ConfigError(f"{path}, line {line}: not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")


def _table(path: Path) -> Records:
    header: list[str] = []
    for line, fields in _table_lines(path):
        if not header:
            header = [name.strip() for name in fields]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise ConfigError(f"{path}, line {line}: the header has the column {twice[0]!r} twice.")
        elif len(fields) != len(header):
            raise ConfigError(
                f"{path}, line {line}: {len(fields)} field(s), but the header has {len(header)}. "
                "A field that holds the separator or a line break needs double quotes."
            )
        else:
            yield f"line {line}", {name: field for name, field in zip(header, fields, strict=True) if name}


def _table_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The fields of each record that isn't blank, with the line where it starts."""
    text = _text(path)
    # Only the header can tell: prompts are full of commas and semicolons.
    header = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
    delimiter = "\t" if path.suffix.lower() == ".tsv" else next((mark for mark in ",;\t" if mark in header), ",")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    line = 1
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(
            f"{path}, line {line}: broken quoting ({error}). A field that starts with a double quote must end "
            "with one, and each one inside it must be doubled."
        ) from None


def _parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return numbered(file.read().to_pylist())
    except (pyarrow.ArrowException, ValueError) as error:
        raise ConfigError(f"{path} is not a readable Parquet file: {error}") from None


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _table,
    ".tsv": _table,
}
